// Repeats a rerouted call without Python, once the Python kernel has said that its routes will not change.
// shortcuts.py builds this file, and is its only caller.

#include <ATen/Context.h>
#include <ATen/TracerMode.h>
#include <ATen/ceil_div.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/convolution_backward_native.h>
#include <ATen/ops/convolution_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/accumulate.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/library.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <mutex>
#include <numeric>
#include <unordered_map>

namespace {

namespace ffi = tvm::ffi;
using at::Tensor;
using torch::jit::Stack;
using Fields = ffi::Map<ffi::String, ffi::Any>;
using Integers = std::vector<int64_t>;

constexpr uintptr_t kAlignment = 64;        // TVM's kernels assume it, unchecked.
constexpr int64_t kScratchAlignment = 512;  // As PyTorch's allocator has it.
constexpr char kScatter[] = "topi_ext::roi_align_backward";

Integers integers(const Fields& fields, const char* name) {
  auto values = fields[name].cast<ffi::Array<int64_t>>();
  return {values.begin(), values.end()};
}

// A dense tensor, as a kernel sees it.
struct Operand {
  explicit Operand(const Fields& fields)
      : shape(integers(fields, "shape")),
        strides(integers(fields, "strides")),
        dtype(ffi::StringToDLDataType(fields["dtype"].cast<ffi::String>())),
        boxes_per_row(fields["boxes_per_row"].cast<int64_t>()) {}

  at::DimVector sized(int64_t boxes) const {
    at::DimVector lengths(shape.begin(), shape.end());
    if (boxes_per_row) lengths[0] = at::ceil_div(boxes, boxes_per_row);
    return lengths;
  }

  Integers shape, strides;
  DLDataType dtype;
  int64_t boxes_per_row;  // 0 unless the first axis grows with ROIAlign's boxes.
};

// A kernel of ours, from one or two tensors to one of their dtype and memory format.
class Kernel {
 public:
  explicit Kernel(const Fields& fields)
      : function_(fields["function"].cast<ffi::Function>()),
        shape_(integers(fields, "shape")),
        strides_(integers(fields, "strides")),
        format_(!fields["channels_last"].cast<bool>() ? at::MemoryFormat::Contiguous
                : shape_.size() == 4                  ? at::MemoryFormat::ChannelsLast
                                                      : at::MemoryFormat::ChannelsLast3d) {
    for (const Fields& operand : fields["operands"].cast<ffi::Array<Fields>>()) operands_.emplace_back(operand);
  }

  Tensor dense(const Tensor& tensor) const {
    bool is_aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignment == 0;
    auto format = tensor.dim() > 2 ? format_ : at::MemoryFormat::Contiguous;
    return is_aligned && tensor.is_contiguous(format) ? tensor : tensor.clone(format);
  }

  Tensor operator()(at::TensorList inputs, int64_t boxes = 0) const {
    auto options = inputs[0].options();
    c10::SmallVector<Tensor, 3> tensors;
    for (const Tensor& input : inputs) tensors.push_back(dense(input));
    c10::SmallVector<at::DimVector, 8> shapes;
    for (const Operand& operand : operands_) shapes.push_back(operand.sized(boxes));
    at::DimVector shape(shape_.begin(), shape_.end());
    shape[0] = shapes[inputs.size()][0];
    tensors.push_back(at::empty_strided(shape, strides_, options));

    c10::SmallVector<int64_t, 8> offsets(tensors.size() + 1, 0);  // One allocation holds all the scratch.
    for (size_t i = tensors.size(); i < operands_.size(); ++i) {
      int64_t bytes = c10::multiply_integers(shapes[i]) * operands_[i].dtype.bits / 8;
      offsets.push_back(offsets.back() + at::round_up(bytes, kScratchAlignment));
    }
    Tensor scratch = offsets.back() ? at::empty({offsets.back()}, options.dtype(at::kByte)) : Tensor();

    DLDevice device = inputs[0].is_cuda() ? DLDevice{kDLCUDA, options.device().index()} : DLDevice{kDLCPU, 0};
    c10::SmallVector<DLTensor, 8> views;
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Tensor& owner = i < tensors.size() ? tensors[i] : scratch;
      views.push_back({static_cast<char*>(const_cast<void*>(owner.const_data_ptr())) + offsets[i], device,
                       static_cast<int32_t>(shapes[i].size()), operands_[i].dtype, shapes[i].data(),
                       const_cast<int64_t*>(operands_[i].strides.data()), 0});
    }
    c10::SmallVector<ffi::AnyView, 8> arguments;
    for (DLTensor& view : views) arguments.emplace_back(&view);

    void *stream = nullptr, *before = nullptr;
#ifdef USE_CUDA
    if (inputs[0].is_cuda()) aoti_torch_get_current_cuda_stream(device.device_id, &stream);
#endif
    TVMFFIEnvSetStream(device.device_type, device.device_id, stream, &before);
    auto restore =
        c10::make_scope_exit([&] { TVMFFIEnvSetStream(device.device_type, device.device_id, before, nullptr); });
    ffi::Any nothing;
    function_.CallPacked(arguments.data(), arguments.size(), &nothing);
    return tensors.back();
  }

 private:
  ffi::Function function_;
  Integers shape_, strides_;  // Of the result.
  at::MemoryFormat format_;
  std::vector<Operand> operands_;  // The inputs, the result, then the scratch.
};

// What a call does for each of its passes. One with no kernel is left to PyTorch, or is not wanted.
struct Plan {
  std::vector<std::optional<Kernel>> kernels;
  std::vector<int64_t*> counters;
};

void convolve(const Plan& plan, Stack& stack) {
  const Tensor &input = stack[0].toTensor(), &weight = stack[1].toTensor();
  auto bias = stack[2].toOptional<Tensor>();
  Tensor out;
  if (const auto& kernel = plan.kernels[0]) {
    out = (*kernel)({input, weight});
    if (bias && bias->defined()) {
      at::DimVector along_channels(out.dim() - 1, 1);
      along_channels[0] = -1;
      out.add_(bias->view(along_channels));
    }
  } else {
    out = at::native::convolution(input, weight, bias, stack[3].toDimVector(), stack[4].toDimVector(),
                                  stack[5].toDimVector(), stack[6].toBool(), stack[7].toDimVector(), stack[8].toInt());
  }
  stack = {std::move(out)};
}

void differentiate(const Plan& plan, Stack& stack) {
  const auto &to_input = plan.kernels[0], &to_weight = plan.kernels[1];
  const Tensor &input = stack[1].toTensor(), &weight = stack[2].toTensor();
  Tensor grad = stack[0].toTensor(), input_grad, weight_grad, bias_grad;
  bool transposed = stack[7].toBool(), is_ours = to_input || to_weight;
  auto left = stack[10].to<std::array<bool, 3>>();
  left[0] &= !to_input, left[1] &= !to_weight;
  if (is_ours) grad = (to_input ? to_input : to_weight)->dense(grad);
  if (left[0] || left[1] || !is_ours) {
    at::DimVector bias_shape = stack[3].isNone() ? at::DimVector() : stack[3].toDimVector();
    std::tie(input_grad, weight_grad, bias_grad) = at::native::convolution_backward(
        grad, input, weight, stack[3].isNone() ? at::OptionalIntArrayRef() : at::IntArrayRef(bias_shape),
        stack[4].toDimVector(), stack[5].toDimVector(), stack[6].toDimVector(), transposed, stack[8].toDimVector(),
        stack[9].toInt(), left);
  } else if (left[2]) {
    at::DimVector axes(grad.dim() - 1);
    std::iota(axes.begin(), axes.end(), 1);
    axes[0] = 0;
    bias_grad = grad.sum(at::IntArrayRef(axes), false, grad.scalar_type());
  }
  if (to_input) input_grad = (*to_input)({grad, weight});
  if (to_weight) weight_grad = transposed ? (*to_weight)({input, grad}) : (*to_weight)({grad, input});
  stack = {std::move(input_grad), std::move(weight_grad), std::move(bias_grad)};
}

void resize(const Plan& plan, Stack& stack) { stack = {(*plan.kernels[0])(stack[0].toTensor())}; }

// ROIAlign, or its gradient.
void pool(const Plan& plan, Stack& stack) {
  const Tensor& rois = stack[1].toTensor();
  stack = {(*plan.kernels[0])({stack[0].toTensor(), rois}, rois.size(0)).contiguous()};
}

struct RoiAlign : torch::autograd::Function<RoiAlign> {
  static constexpr bool is_traceable = true;  // By compiled autograd.
  static constexpr const char* kAttributes[] = {"scale", "height", "width", "samples", "aligned"};

  static Tensor forward(torch::autograd::AutogradContext* saved, const Tensor& input, const Plan* plan, Stack* stack) {
    saved->save_for_backward({(*stack)[1].toTensor()});
    saved->saved_data["shape"] = input.sizes();
    for (size_t i = 0; i < std::size(kAttributes); ++i) saved->saved_data[kAttributes[i]] = (*stack)[2 + i];
    pool(*plan, *stack);
    return torch::jit::pop(*stack).toTensor();
  }

  static std::vector<Tensor> backward(torch::autograd::AutogradContext* saved, std::vector<Tensor> grads) {
    static auto scatter = c10::Dispatcher::singleton().findSchemaOrThrow(kScatter, "");
    Stack stack = {grads[0], saved->get_saved_variables()[0], saved->saved_data["shape"]};
    for (const char* name : kAttributes) stack.push_back(saved->saved_data[name]);
    scatter.callBoxed(stack);
    return {stack[0].toTensor(), Tensor(), Tensor()};
  }
};

void pool_under_autograd(const Plan& plan, Stack& stack) {
  stack = {RoiAlign::apply(Tensor(stack[0].toTensor()), &plan, &stack)};
}

void pool_under_autocast(const Plan& plan, Stack& stack) {
  if (stack[1].toTensor().element_size() == 2) stack[1] = stack[1].toTensor().to(at::kFloat);
  pool_under_autograd(plan, stack);
}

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
  if (name == kScatter || c10::isBackendDispatchKey(key)) return pool;
  return c10::autograd_dispatch_keyset.has(c10::toFunctionalityKey(key)) ? pool_under_autograd : pool_under_autocast;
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
        has_boxes_(!name.starts_with("aten::")),
        is_scatter_(name == kScatter) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    // A second derivative needs the node that Python makes.
    if (!is_plain(keys) || (is_scatter_ && at::GradMode::is_enabled())) return call_python(op, keys, stack, nullptr);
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
      describe(arguments[i], key, i == 1 || is_scatter_ ? boxes : std::nullopt);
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
  bool has_boxes_, is_scatter_;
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
