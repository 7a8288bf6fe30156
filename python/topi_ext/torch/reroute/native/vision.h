// What the kernels of roi.py and deform_conv.py do, at each layer of the dispatcher.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/add.h>
#include <torch/csrc/autograd/custom_function.h>

#include "kernel.h"

namespace topi_ext {

using torch::autograd::AutogradContext;
using torch::jit::Stack;

constexpr char kPoolBackward[] = "topi_ext::roi_align_backward";
constexpr char kDeformBackward[] = "topi_ext::deform_conv2d_backward";

inline c10::IValue widened(const c10::IValue& value) {
  return value.toTensor().element_size() == 2 ? value.toTensor().to(at::kFloat) : value;
}

// ROIAlign, or its gradient.
inline void pool(const Plan& plan, Stack& stack) {
  const Tensor& rois = stack[1].toTensor();
  stack = {(*plan.kernels[0])({stack[0].toTensor(), rois}, rois.size(0))[0].contiguous()};
}

struct RoiAlign : torch::autograd::Function<RoiAlign> {
  static constexpr bool is_traceable = true;  // By compiled autograd.
  static constexpr const char* kAttributes[] = {"scale", "height", "width", "samples", "aligned"};

  static Tensor forward(AutogradContext* saved, Tensor input, Tensor rois, const Plan* plan, Stack* stack) {
    saved->save_for_backward({rois});
    saved->saved_data["shape"] = input.sizes();
    for (size_t i = 0; i < std::size(kAttributes); ++i) saved->saved_data[kAttributes[i]] = (*stack)[2 + i];
    pool(*plan, *stack);
    return torch::jit::pop(*stack).toTensor();
  }

  static std::vector<Tensor> backward(AutogradContext* saved, std::vector<Tensor> grads) {
    static auto scatter = c10::Dispatcher::singleton().findSchemaOrThrow(kPoolBackward, "");
    Stack stack = {grads[0], saved->get_saved_variables()[0], saved->saved_data["shape"]};
    for (const char* name : kAttributes) stack.push_back(saved->saved_data[name]);
    scatter.callBoxed(stack);
    return {stack[0].toTensor(), Tensor(), Tensor(), Tensor()};
  }
};

inline void pool_under_autograd(const Plan& plan, Stack& stack) {
  stack = {RoiAlign::apply(Tensor(stack[0].toTensor()), Tensor(stack[1].toTensor()), &plan, &stack)};
}

inline void pool_under_autocast(const Plan& plan, Stack& stack) {
  stack[1] = widened(stack[1]);
  pool_under_autograd(plan, stack);
}

// The places of the arguments of deformable convolution. Its geometry lies between the last two.
enum Deform { kInput, kWeight, kOffset, kMask, kBias, kMasked = 13 };

inline void deform(const Plan& plan, Stack& stack) {
  Tensors inputs;
  for (int place = kInput; place < kMask + stack[kMasked].toBool(); ++place) inputs.push_back(stack[place].toTensor());
  Tensor sums = (*plan.kernels[0])(inputs)[0];
  Tensor out = sums.is_contiguous() ? sums : at::empty(sums.sizes(), sums.options());
  stack = {at::add_out(out, sums, stack[kBias].toTensor().view({-1, 1, 1}))};
}

// From the output's gradient, the five tensors, the geometry, whether there is a mask, and which gradients are wanted.
inline void deform_backward(const Plan& plan, Stack& stack) {
  const auto &to_data = plan.kernels[0], &to_weight = plan.kernels[1];
  const Tensor &grad = stack[0].toTensor(), &weight = stack[1 + kWeight].toTensor();
  auto wanted = stack[8].to<std::array<bool, 5>>();
  std::array<Tensor, 5> found;
  if (wanted[kBias]) found[kBias] = grad.sum(at::IntArrayRef{0, 2, 3}, false, stack[1 + kBias].toTensor().scalar_type());
  if (to_data || to_weight) {
    const Kernel& either = to_data ? *to_data : *to_weight;
    Tensors inputs = {either.dense(grad)};
    for (int place : {kInput, kOffset}) inputs.push_back(either.dense(stack[1 + place].toTensor()));
    if (stack[7].toBool()) inputs.push_back(either.dense(stack[1 + kMask].toTensor()));
    if (to_weight) found[kWeight] = (*to_weight)(inputs)[0];
    if (to_data) {
      inputs.insert(inputs.begin() + 2, weight);
      Tensors grads = (*to_data)(inputs);
      grads.resize(3);
      found[kInput] = grads[0], found[kOffset] = grads[1], found[kMask] = grads[2];
    }
  }
  c10::List<Tensor> results;
  for (size_t place = 0; place < found.size(); ++place) {
    if (wanted[place]) results.push_back(found[place]);
  }
  stack = {std::move(results)};
}

struct DeformConv2d : torch::autograd::Function<DeformConv2d> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* saved, at::TensorList tensors, const Plan* plan, Stack* stack) {
    saved->save_for_backward(tensors.vec());
    Integers geometry;
    for (int place = kBias + 1; place < kMasked; ++place) geometry.push_back((*stack)[place].toInt());
    saved->saved_data["geometry"] = geometry;
    saved->saved_data["masked"] = (*stack)[kMasked];
    deform(*plan, *stack);
    return torch::jit::pop(*stack).toTensor();
  }

  static std::vector<Tensor> backward(AutogradContext* saved, std::vector<Tensor> grads) {
    static auto differentiate = c10::Dispatcher::singleton().findSchemaOrThrow(kDeformBackward, "");
    bool masked = saved->saved_data["masked"].toBool();
    Stack stack = {grads[0]};
    for (const Tensor& tensor : saved->get_saved_variables()) stack.push_back(tensor);
    std::array<bool, 5> wanted;
    for (int place = kInput; place <= kBias; ++place) wanted[place] = saved->needs_input_grad(place);
    wanted[kMask] &= masked;
    torch::jit::push(stack, saved->saved_data["geometry"], masked, wanted);
    differentiate.callBoxed(stack);
    std::vector<Tensor> found = stack[0].toTensorVector(), results(wanted.size() + 2);
    for (size_t place = 0, next = 0; place < wanted.size(); ++place) {
      if (wanted[place]) results[place] = found[next++];
    }
    return results;
  }
};

inline void deform_under_autograd(const Plan& plan, Stack& stack) {
  // Offsets are often a slice. Copied here, they serve both passes.
  stack[kOffset] = stack[kOffset].toTensor().contiguous(plan.kernels[0]->format);
  Tensors tensors;
  for (int place = kInput; place <= kBias; ++place) tensors.push_back(stack[place].toTensor());
  stack = {DeformConv2d::apply(at::TensorList(tensors), &plan, &stack)};
}

inline void deform_under_autocast(const Plan& plan, Stack& stack) {
  auto dtype = stack[kInput].toTensor().scalar_type();
  if (stack[kOffset].toTensor().scalar_type() != dtype || stack[kMask].toTensor().scalar_type() != dtype) {
    for (int place : {kOffset, kMask}) stack[place] = widened(stack[place]);
  }
  stack[kWeight] = stack[kWeight].toTensor().to(dtype, false, false, plan.kernels[0]->format);
  deform_under_autograd(plan, stack);
}

}  // namespace topi_ext
