// Repeats a rerouted call without Python, once the Python kernel has said that its routes will not change.
// shortcuts.py builds this file, and is its only caller.

#include <ATen/Context.h>
#include <ATen/TracerMode.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

#include "aten.h"
#include "vision.h"

namespace {

using namespace topi_ext;

// A plan serves any number of `boxes` but 0. They are given for a tensor with a row for each.
void describe(const c10::IValue& value, Integers& key, std::optional<int64_t> boxes = std::nullopt) {
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor& tensor = value.toTensor();
    key.insert(key.end(), {tensor.dim(), static_cast<int64_t>(tensor.scalar_type()), tensor.get_device()});
    int64_t* lengths = &*key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
    if (boxes && tensor.dim()) lengths[0] = *boxes && lengths[0] == *boxes;
    key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
  } else if (value.isList()) {
    key.push_back(value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) describe(item, key);
  } else if (value.isTensor() || value.isNone()) {
    key.push_back(-1);
  } else {
    key.insert(key.end(), {0, value.isDouble() ? c10::bit_cast<int64_t>(value.toDouble())
                              : value.isBool() ? value.toBool()
                                               : value.toInt()});
  }
}

std::mutex plans_lock;
// Never destroyed: at exit, the libraries that they refer to may be gone.
auto& plans = *new std::unordered_map<Integers, std::shared_ptr<const Plan>, c10::hash<Integers>>;
auto& registrations = *new std::vector<torch::Library>;
thread_local const Integers* in_python = nullptr;  // The call that the Python kernel is serving.

using Repeat = void (*)(const Plan&, Stack&);

Repeat repeat_of(const std::string& name, c10::DispatchKey key) {
  if (name == "aten::convolution") return convolve;
  if (name == "aten::convolution_backward") return differentiate;
  if (name.starts_with("aten::")) return resize;
  if (name == kPoolBackward) return pool;
  if (name == kDeformBackward) return deform_backward;
  bool pools = name == "torchvision::roi_align";
  if (c10::isBackendDispatchKey(key)) return pools ? pool : deform;
  if (c10::autocast_dispatch_keyset.has(key)) return pools ? pool_under_autocast : deform_under_autocast;
  return pools ? pool_under_autograd : deform_under_autograd;
}

// Whether no subclass, mode or function transform waits below this kernel.
bool is_plain(c10::DispatchKeySet keys) {
  constexpr c10::DispatchKeySet usual({c10::DispatchKey::Dense, c10::DispatchKey::BackendSelect});
  auto others = keys - usual - c10::autograd_dispatch_keyset_with_ADInplaceOrView - c10::autocast_dispatch_keyset;
  return others.highestFunctionalityKey() == c10::DispatchKey::Undefined;
}

class Shortcut : public c10::OperatorKernel {
 public:
  Shortcut(c10::SafeKernelFunction python, const std::string& name, c10::DispatchKey key)
      : python_(std::move(python)),
        repeat_(repeat_of(name, key)),
        has_boxes_(name.find("roi_align") != name.npos),
        is_derivative_(name == kPoolBackward || name == kDeformBackward) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    // A second derivative needs the node that Python makes.
    if (!is_plain(keys) || (is_derivative_ && at::GradMode::is_enabled())) return call_python(op, keys, stack, nullptr);
    // The interpreter of TorchScript keeps other values below the arguments.
    Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
    auto& context = at::globalContext();
    Integers key;
    key.reserve(96);
    key.insert(key.end(), {reinterpret_cast<int64_t>(&op.schema()), reinterpret_cast<int64_t>(repeat_),
                           at::tracer::impl::is_dispatch_enabled(),
                           context.deterministicAlgorithms() || context.deterministicCuDNN(),
                           context.userEnabledCuDNN(), context.allowTF32CuDNN(at::Float32Op::CONV)});
    std::optional<int64_t> boxes;
    if (has_boxes_ && arguments[1].toTensor().dim()) boxes = arguments[1].toTensor().size(0);
    for (size_t i = 0; i < arguments.size(); ++i) {
      describe(arguments[i], key, i == 1 || is_derivative_ ? boxes : std::nullopt);
    }
    if (auto plan = counted_plan(key)) {
      c10::DeviceGuard device(arguments[0].toTensor().device());
      repeat_(*plan, arguments);
    } else {
      call_python(op, keys, &arguments, &key);
    }
    std::move(arguments.begin(), arguments.end(), std::back_inserter(*stack));
  }

 private:
  void call_python(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack, const Integers* key) const {
    auto restore = c10::make_scope_exit([outer = std::exchange(in_python, key)] { in_python = outer; });
    python_.callBoxed(op, keys, stack);
  }

  static std::shared_ptr<const Plan> counted_plan(const Integers& key) {
    std::lock_guard guard(plans_lock);
    auto found = plans.find(key);
    if (found == plans.end()) return nullptr;
    for (int64_t* counter : found->second->counters) ++*counter;
    return found->second;
  }

  c10::SafeKernelFunction python_;
  Repeat repeat_;
  bool has_boxes_, is_derivative_;
};

// Goes in front of the kernel that an operator has now.
void attach(std::string name, ffi::String key_name) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;  // Overriding a kernel is meant.
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  c10::DispatchKey key = c10::parseDispatchKey(key_name);
  auto python = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "").getComputedKernelForDispatchKey(key);
  registrations.emplace_back(torch::Library::IMPL, name.substr(0, name.find(':')), key, __FILE__, __LINE__)
      .impl(name.c_str(),
            torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Shortcut>(std::move(python), name, key)));
}

void detach() { registrations.clear(); }

// Plans every later call like the one that this thread is serving. Each call adds 1 at the addresses `counters`.
void settle(ffi::Array<ffi::Optional<Fields>> kernels, ffi::Array<int64_t> counters) {
  if (!in_python) return;
  auto plan = std::make_shared<Plan>();
  for (const auto& fields : kernels) plan->kernels.push_back(fields ? std::optional(Kernel(*fields)) : std::nullopt);
  for (int64_t address : counters) plan->counters.push_back(reinterpret_cast<int64_t*>(address));
  std::lock_guard guard(plans_lock);
  plans.emplace(*in_python, std::move(plan));
}

void forget() {
  std::lock_guard guard(plans_lock);
  plans.clear();
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(attach, attach);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(detach, detach);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(settle, settle);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(forget, forget);
