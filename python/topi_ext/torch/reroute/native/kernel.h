// Runs a built kernel on PyTorch's tensors, as `Kernel` in kernel.py does.

#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ceil_div.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include "c_call.h"

namespace topi_ext {

using at::Tensor;
using Fields = ffi::Map<ffi::String, ffi::Any>;
using Integers = std::vector<int64_t>;
using Tensors = c10::SmallVector<Tensor, 8>;

constexpr uintptr_t kAlignment = 64;        // TVM's kernels assume it, unchecked.
constexpr int64_t kScratchAlignment = 512;  // As PyTorch's allocator has it.

inline Integers integers(const Fields& fields, const char* name) {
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
  int64_t boxes_per_row;  // 0 unless the first axis grows with the number of boxes.
};

// An output, with its axes in PyTorch's order.
struct Result {
  explicit Result(const Fields& fields)
      : shape(integers(fields, "shape")),
        strides(integers(fields, "strides")),
        dtype(static_cast<at::ScalarType>(fields["dtype"].cast<int64_t>())) {}

  Integers shape, strides;
  at::ScalarType dtype;
};

inline Tensor dense(const Tensor& tensor, at::MemoryFormat format) {
  bool is_aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignment == 0;
  return is_aligned && tensor.is_contiguous(format) ? tensor : tensor.clone(format);
}

class Kernel {
 public:
  explicit Kernel(const Fields& fields)
      : function_(function_of(fields["function"])),
        formats_(integers(fields, "formats")),
        updated_(integers(fields, "updated")) {
    for (const Fields& result : fields["results"].cast<ffi::Array<Fields>>()) results_.emplace_back(result);
    for (const Fields& operand : fields["operands"].cast<ffi::Array<Fields>>()) operands_.emplace_back(operand);
  }

  // Takes the inputs, and appends the outputs to them.
  void operator()(Tensors& tensors) const {
    // Memory comes straight from the allocator. The dispatcher would only add host time.
    bool is_cuda = tensors[0].is_cuda();
    c10::Allocator* allocator = is_cuda ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
    c10::DispatchKeySet backend(is_cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    int64_t boxes = 0;
    Tensors overwritten;
    for (int64_t place : updated_) overwritten.push_back(tensors[place]);
    for (size_t i = 0; i < tensors.size(); ++i) {
      tensors[i] = dense(tensors[i], static_cast<at::MemoryFormat>(formats_[i]));
      if (operands_[i].boxes_per_row) boxes = tensors[i].size(0);
    }
    c10::SmallVector<at::DimVector, 16> shapes;
    for (const Operand& operand : operands_) shapes.push_back(operand.sized(boxes));
    for (const Result& result : results_) {
      at::DimVector shape(result.shape.begin(), result.shape.end());
      shape[0] = shapes[tensors.size()][0];
      tensors.push_back(at::detail::empty_strided_generic(shape, result.strides, allocator, backend, result.dtype));
    }
    for (int64_t place : updated_) tensors.push_back(Tensor(tensors[place]));

    c10::SmallVector<int64_t, 16> offsets(tensors.size() + 1, 0);  // One allocation holds all the scratch.
    for (size_t i = tensors.size(); i < operands_.size(); ++i) {
      int64_t bytes = c10::multiply_integers(shapes[i]) * operands_[i].dtype.bits / 8;
      offsets.push_back(offsets.back() + at::round_up(bytes, kScratchAlignment));
    }
    c10::DataPtr scratch = offsets.back() ? allocator->allocate(offsets.back()) : c10::DataPtr();

    DLDevice device = is_cuda ? DLDevice{kDLCUDA, tensors[0].device().index()} : DLDevice{kDLCPU, 0};
    c10::SmallVector<DLTensor, 16> views;
    for (size_t i = 0; i < operands_.size(); ++i) {
      void* start = i < tensors.size() ? const_cast<void*>(tensors[i].const_data_ptr()) : scratch.get();
      views.push_back({static_cast<char*>(start) + offsets[i], device, static_cast<int32_t>(shapes[i].size()),
                       operands_[i].dtype, shapes[i].data(), const_cast<int64_t*>(operands_[i].strides.data()), 0});
    }
    c10::SmallVector<ffi::AnyView, 16> arguments;
    for (DLTensor& view : views) arguments.emplace_back(&view);

    void *stream = nullptr, *before = nullptr;
#ifdef USE_CUDA
    if (is_cuda) aoti_torch_get_current_cuda_stream(device.device_id, &stream);
#endif
    TVMFFIEnvSetStream(device.device_type, device.device_id, stream, &before);
    auto restore =
        c10::make_scope_exit([&] { TVMFFIEnvSetStream(device.device_type, device.device_id, before, nullptr); });
    ffi::Any nothing;
    function_.CallPacked(arguments.data(), arguments.size(), &nothing);
    for (; !overwritten.empty(); overwritten.pop_back(), tensors.pop_back()) {
      if (!tensors.back().is_same(overwritten.back())) overwritten.back().variable_data().copy_(tensors.back());
    }
  }

 private:
  ffi::Function function_;
  Integers formats_;  // The memory format in which it reads each input.
  Integers updated_;  // The inputs that its last outputs overwrite.
  std::vector<Result> results_;
  std::vector<Operand> operands_;  // The inputs, the outputs, then the scratch.
};

}  // namespace topi_ext
