// Calls another library's C function, as `CFunction` in runtime/c_call.py does.

#pragma once

#include <c10/util/Exception.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <array>
#include <tuple>

namespace topi_ext {

namespace ffi = tvm::ffi;

class CCall {
 public:
  // Each argument is an integer, a list with the place of a tensor, or the name of the stream.
  explicit CCall(const ffi::Array<ffi::Any>& call)
      : name_(call[0].cast<std::string>()), address_(call[1].cast<int64_t>()) {
    auto arguments = call[2].cast<ffi::Array<ffi::Any>>();
    TORCH_CHECK(arguments.size() <= fixed_.size(), name_, " takes too many arguments");
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (auto word = arguments[i].as<int64_t>())
        fixed_[i] = *word;
      else if (arguments[i].as<ffi::String>())
        streams_.push_back(i);
      else
        tensors_.emplace_back(i, arguments[i].cast<ffi::Array<int64_t>>()[0]);
    }
  }

  void operator()(ffi::PackedArgs tensors, ffi::Any*) const {
    DLDevice device = tensors[0].cast<DLTensor*>()->device;
    set_device_(static_cast<int>(device.device_type), device.device_id);  // A new thread has no context yet.
    Words words = fixed_;
    for (auto [i, place] : tensors_) words[i] = reinterpret_cast<uintptr_t>(tensors[place].cast<DLTensor*>()->data);
    for (size_t i : streams_)
      words[i] = reinterpret_cast<uintptr_t>(TVMFFIEnvGetStream(device.device_type, device.device_id));
    int status =
        std::apply([&](auto... word) { return reinterpret_cast<int (*)(decltype(word)...)>(address_)(word...); }, words);
    TORCH_CHECK(!status, name_, " failed with status ", status);
  }

 private:
  using Words = std::array<uintptr_t, 16>;  // A function that takes fewer ignores the rest.

  std::string name_;
  uintptr_t address_;
  Words fixed_ = {};
  std::vector<std::pair<size_t, int64_t>> tensors_;
  std::vector<size_t> streams_;
  ffi::Function set_device_ = ffi::Function::GetGlobalRequired("__tvm_set_device");
};

// A built kernel's function, or one that makes a described call.
inline ffi::Function function_of(const ffi::Any& value) {
  if (auto built = value.as<ffi::Function>()) return *built;
  return ffi::Function::FromPacked(CCall(value.cast<ffi::Array<ffi::Any>>()));
}

}  // namespace topi_ext
