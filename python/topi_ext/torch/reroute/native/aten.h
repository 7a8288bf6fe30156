// What the kernels of conv.py and resize.py do. Each takes an operator's arguments, and leaves its results.

#pragma once

#include <ATen/core/stack.h>
#include <ATen/ops/convolution_backward_native.h>
#include <ATen/ops/convolution_native.h>

#include <numeric>

#include "kernel.h"

namespace topi_ext {

using torch::jit::Stack;

inline void convolve(const Plan& plan, Stack& stack) {
  const Tensor &input = stack[0].toTensor(), &weight = stack[1].toTensor();
  auto bias = stack[2].toOptional<Tensor>();
  Tensor out;
  if (const auto& kernel = plan.kernels[0]) {
    out = (*kernel)({input, weight})[0];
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

inline void differentiate(const Plan& plan, Stack& stack) {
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
  if (to_input) input_grad = (*to_input)({grad, weight})[0];
  if (to_weight) weight_grad = (transposed ? (*to_weight)({input, grad}) : (*to_weight)({grad, input}))[0];
  stack = {std::move(input_grad), std::move(weight_grad), std::move(bias_grad)};
}

inline void resize(const Plan& plan, Stack& stack) { stack = {(*plan.kernels[0])(stack[0].toTensor())[0]}; }

}  // namespace topi_ext
