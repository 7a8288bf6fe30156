// Repeats a rerouted call without Python, once the Python kernel has given a plan for calls like it.
// shortcuts.py builds this file, and is its only caller.

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TracerMode.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/hash.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

#include "plan.h"

namespace {

using namespace topi_ext;

// All that the Python kernel can see of a call, and its tensors.
struct Call {
  // In an argument that `has_boxes`, a plan serves any length of the first axes but 0, if they agree.
  void add(const c10::IValue& value, bool has_boxes) {
    if (value.isTensor() && value.toTensor().defined()) {
      const Tensor& tensor = tensors.emplace_back(value.toTensor());
      key.append({tensor.dim(), static_cast<int64_t>(tensor.scalar_type()), tensor.get_device(), tensor.requires_grad(),
                  tensor._fw_grad(0).defined()});
      size_t first_axis = key.size();
      key.append(tensor.sizes().begin(), tensor.sizes().end());
      if (has_boxes && tensor.dim()) {
        if (boxes < 0) boxes = key[first_axis];
        key[first_axis] = boxes && key[first_axis] == boxes;
      }
      key.append(tensor.strides().begin(), tensor.strides().end());
    } else if (value.isList()) {
      key.push_back(value.toListRef().size());
      for (const c10::IValue& item : value.toListRef()) add(item, has_boxes);
    } else if (value.isString()) {
      key.push_back(std::hash<std::string_view>()(value.toStringView()));
    } else if (value.isTensor() || value.isNone()) {
      key.push_back(-1);
    } else {
      key.append({0, value.isDouble() ? c10::bit_cast<int64_t>(value.toDouble())
                     : value.isBool() ? value.toBool()
                                      : value.toInt()});
    }
  }

  c10::SmallVector<int64_t, 128> key;
  Numbered tensors;
  int64_t boxes = -1;
};

std::string_view bytes_of(const Call& call) {
  return {reinterpret_cast<const char*>(call.key.data()), call.key.size_in_bytes()};
}

struct HashOfBytes : std::hash<std::string_view> {
  using is_transparent = void;
};

std::mutex plans_lock;
// Never destroyed: at exit, the libraries that they refer to may be gone. A null plan leaves its calls to Python.
auto& plans = *new std::unordered_map<std::string, std::shared_ptr<const Plan>, HashOfBytes, std::equal_to<>>;
auto& registrations = *new std::vector<torch::Library>;

struct Unplanned {
  const Call& call;
  const Overridden& overridden;
};
thread_local const Unplanned* in_python = nullptr;  // The call that the Python kernel is serving.

// Whether no subclass, mode or function transform waits below this kernel.
bool is_plain(c10::DispatchKeySet keys) {
  constexpr c10::DispatchKeySet usual({c10::DispatchKey::Dense, c10::DispatchKey::BackendSelect});
  auto others = keys - usual - c10::autograd_dispatch_keyset_with_ADInplaceOrView - c10::autocast_dispatch_keyset;
  return others.highestFunctionalityKey() == c10::DispatchKey::Undefined;
}

class Shortcut : public c10::OperatorKernel {
 public:
  Shortcut(c10::SafeKernelFunction python, Overridden overridden, int64_t boxes_at)
      : python_(std::move(python)), overridden_(std::move(overridden)), boxes_at_(boxes_at) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (!is_plain(keys)) return call_python(op, keys, stack, nullptr);
    auto& context = at::globalContext();
    auto precision = [&](at::Float32Op kind) {
      return static_cast<int64_t>(context.float32Precision(at::Float32Backend::CUDA, kind));
    };
    Call call;
    call.key = {reinterpret_cast<int64_t>(&op.schema()),
                static_cast<int64_t>(overridden_.keys.raw_repr()),
                at::tracer::impl::is_dispatch_enabled(),
                at::GradMode::is_enabled(),
                at::SavedTensorDefaultHooks::get_tls_state().stack.empty(),
                context.deterministicAlgorithms(),
                context.deterministicCuDNN(),
                context.userEnabledCuDNN(),
                context.benchmarkCuDNN(),
                precision(at::Float32Op::CONV),
                precision(at::Float32Op::MATMUL)};
    // The interpreter of TorchScript keeps other values below the arguments.
    auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    for (size_t i = 0; i < arguments.size(); ++i) call.add(arguments[i], static_cast<int64_t>(i) == boxes_at_);
    auto [is_known, plan] = counted_plan(call);
    if (!plan) {
      Unplanned unplanned = {call, overridden_};
      return call_python(op, keys, stack, is_known ? nullptr : &unplanned);
    }
    torch::jit::drop(*stack, arguments.size());
    c10::DeviceGuard device(call.tensors[0].device());
    for (const Step& step : plan->steps) step(call.tensors);
    for (size_t i = 0; i < plan->results.size(); ++i) {
      c10::IValue result = plan->results[i](call.tensors);
      stack->push_back(result.isNone() ? Tensor() : std::move(result));
    }
  }

 private:
  void call_python(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack, const Unplanned* call) const {
    auto restore = c10::make_scope_exit([outer = std::exchange(in_python, call)] { in_python = outer; });
    python_.callBoxed(op, keys, stack);
  }

  static std::pair<bool, std::shared_ptr<const Plan>> counted_plan(const Call& call) {
    std::lock_guard guard(plans_lock);
    auto found = plans.find(bytes_of(call));
    if (found == plans.end() || !found->second) return {found != plans.end(), nullptr};
    for (int64_t* counter : found->second->counters) ++*counter;
    return {true, found->second};
  }

  c10::SafeKernelFunction python_;
  Overridden overridden_;
  int64_t boxes_at_;
};

// Notes the kernel that an operator has before a Python one overrides it.
void keep_stock(std::string name, std::string key_name) {
  c10::DispatchKey key = c10::parseDispatchKey(key_name);
  auto op = find_operator(name);
  Overridden stock = {op, op.getComputedKernelForDispatchKey(key), c10::DispatchKeySet(key)};
  all_overridden.insert_or_assign(name + " " + key_name, stock);
}

// Goes in front of that Python kernel.
void attach(std::string name, std::string key_name, int64_t boxes_at) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;  // Overriding a kernel is meant.
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  c10::DispatchKey key = c10::parseDispatchKey(key_name);
  const Overridden& stock = all_overridden.at(name + " " + key_name);
  auto shortcut = std::make_unique<Shortcut>(stock.op.getComputedKernelForDispatchKey(key), stock, boxes_at);
  registrations.emplace_back(torch::Library::IMPL, name.substr(0, name.find(':')), key, __FILE__, __LINE__)
      .impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(shortcut)));
}

void detach() { registrations.clear(); }

bool wants_plan() { return in_python; }

// For every later call like the one that this thread is serving. Each adds 1 at the addresses `counters`.
void add_plan(ffi::Optional<Fields> fields, ffi::Array<int64_t> counters) {
  std::shared_ptr<Plan> plan;
  if (fields) {
    plan = std::make_shared<Plan>(steps_of(*fields, in_python->overridden), values(*fields, "results"));
    for (int64_t address : counters) plan->counters.push_back(reinterpret_cast<int64_t*>(address));
  }
  std::lock_guard guard(plans_lock);
  plans.emplace(bytes_of(in_python->call), std::move(plan));
}

void forget() {
  std::lock_guard guard(plans_lock);
  plans.clear();
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(keep_stock, keep_stock);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(attach, attach);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(detach, detach);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(wants_plan, wants_plan);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_plan, add_plan);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(forget, forget);
