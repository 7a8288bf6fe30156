// Repeats the steps that a Python kernel took. plans.py writes them, and says how tensors are numbered.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <torch/csrc/autograd/custom_function.h>

#include <map>

#include "kernel.h"

namespace topi_ext {

using torch::jit::Stack;
using Numbered = c10::SmallVector<Tensor, 24>;

template <class Item>
c10::IValue list_of(const ffi::Array<ffi::Any>& items) {
  c10::List<Item> list;
  for (const ffi::Any& item : items) list.push_back(item.cast<Item>());
  return list;
}

inline c10::IValue constant(const ffi::Any& value) {
  if (value == nullptr) return {};
  if (value.type_index() == kTVMFFIBool) return value.cast<bool>();
  if (value.type_index() == kTVMFFIInt) return value.cast<int64_t>();
  if (value.type_index() == kTVMFFIFloat) return value.cast<double>();
  if (auto text = value.as<ffi::String>()) return std::string(*text);
  auto items = value.cast<ffi::Array<ffi::Any>>();
  int kind = items.empty() ? kTVMFFIInt : items[0].type_index();
  return kind == kTVMFFIBool  ? list_of<bool>(items)
         : kind == kTVMFFIInt ? list_of<int64_t>(items)
                              : list_of<double>(items);
}

// An argument or a result: a constant, a tensor or a list of tensors.
struct Value {
  explicit Value(c10::IValue constant) : fixed(std::move(constant)) {}
  explicit Value(const Fields& fields) : is_list(fields.count("tensors")) {
    if (fields.count("constant"))
      fixed = constant(fields["constant"]);
    else
      numbers = is_list ? integers(fields, "tensors") : Integers{fields["tensor"].cast<int64_t>()};
  }

  c10::IValue operator()(const Numbered& tensors) const {
    if (numbers.empty()) return fixed;
    if (!is_list) return tensors[numbers[0]];
    c10::List<Tensor> list;
    for (int64_t number : numbers) list.push_back(tensors[number]);
    return list;
  }

  c10::IValue fixed;
  Integers numbers;
  bool is_list = false;
};

inline std::vector<Value> values(const Fields& fields, const char* name) {
  std::vector<Value> found;
  for (const Fields& value : fields[name].cast<ffi::Array<Fields>>()) found.emplace_back(value);
  return found;
}

inline c10::OperatorHandle find_operator(const std::string& name) {
  size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(),
                                                        name.c_str() + std::min(dot + 1, name.size()));
}

// The operator whose kernel is being repeated, and the kernel that it had before ours.
struct Overridden {
  c10::OperatorHandle op;
  c10::SafeKernelFunction stock;
  c10::DispatchKeySet keys;
};

// By the operator's name, a space and the key's. Never destroyed: at exit, their libraries may be gone.
inline auto& all_overridden = *new std::map<std::string, Overridden>;

using Step = std::function<void(Numbered&)>;
inline std::vector<Step> steps_of(const Fields& fields, const Overridden& overridden);

inline Step operator_step(const Fields& fields, const Overridden& running, bool is_stock) {
  auto name = fields["name"].cast<std::string>();
  Overridden overridden = is_stock && !name.empty() ? all_overridden.at(name) : running;
  auto op = is_stock ? overridden.op : find_operator(name);
  auto arguments = values(fields, "arguments");
  auto keywords = fields["keywords"].cast<ffi::Map<ffi::String, Fields>>();
  for (const c10::Argument& later : c10::ArrayRef(op.schema().arguments()).slice(arguments.size())) {
    arguments.push_back(keywords.count(later.name()) ? Value(keywords[later.name()]) : Value(*later.default_value()));
  }
  return [=](Numbered& tensors) {
    Stack stack;
    stack.reserve(arguments.size());
    for (const Value& argument : arguments) stack.push_back(argument(tensors));
    is_stock ? overridden.stock.callBoxed(op, overridden.keys, &stack) : op.callBoxed(stack);
    for (c10::IValue& result : stack) tensors.push_back(std::move(result).toTensor());
  };
}

inline Step kernel_step(const Fields& fields) {
  return [kernel = Kernel(fields), inputs = integers(fields, "inputs")](Numbered& tensors) {
    Tensors own;
    for (int64_t number : inputs) own.push_back(tensors[number]);
    kernel(own);
    tensors.append(std::make_move_iterator(own.begin() + inputs.size()), std::make_move_iterator(own.end()));
  };
}

// Steps that autograd takes as one, as `Node` in tape.py describes them.
struct NodePlan {
  std::vector<Step> steps;
  Integers inputs, outputs, saved, constant;
  std::vector<std::pair<std::string, c10::IValue>> gradients;
};

struct Repeated : torch::autograd::Function<Repeated> {
  using Context = torch::autograd::AutogradContext;
  static constexpr bool is_traceable = true;  // By compiled autograd.

  static std::vector<Tensor> forward(Context* node, at::TensorList, const NodePlan* plan, Numbered* tensors) {
    for (const Step& step : plan->steps) step(*tensors);
    std::vector<Tensor> saved, constant, outputs;
    for (int64_t number : plan->saved) saved.push_back(number < 0 ? Tensor() : (*tensors)[number]);
    for (int64_t number : plan->constant) constant.push_back((*tensors)[number]);
    node->mark_non_differentiable(constant);
    node->set_materialize_grads(false);
    for (int64_t number : plan->outputs) outputs.push_back(std::move((*tensors)[number]));
    node->save_for_backward(std::move(saved));
    node->saved_data.insert(plan->gradients.begin(), plan->gradients.end());
    return outputs;
  }

  static std::vector<Tensor> backward(Context* node, std::vector<Tensor> grads) {
    auto& kept = node->saved_data;
    c10::List<std::optional<Tensor>> tensors;
    for (const auto& part : {grads, node->get_saved_variables()}) {
      for (const Tensor& one : part) tensors.push_back(one.defined() ? std::optional(one) : std::nullopt);
    }
    c10::List<bool> wanted;
    for (const c10::IValue& may : kept["wanted"].toListRef())
      wanted.push_back(may.toBool() && node->needs_input_grad(wanted.size()));
    std::vector<Tensor> results(wanted.size() + 2);
    if (!grads[0].defined() || std::none_of(wanted.begin(), wanted.end(), [](bool one) { return one; })) return results;
    Stack stack = {kept["name"], std::move(tensors), kept["shapes"], kept["call"], wanted};
    find_operator(kept["operator"].toStringRef()).callBoxed(stack);
    std::vector<Tensor> found = stack[0].toTensorVector();
    for (size_t place = 0, next = 0; place < wanted.size(); ++place) {
      if (wanted.get(place)) results[place] = std::move(found[next++]);
    }
    return results;
  }
};

inline Step node_step(const Fields& fields, const Overridden& overridden) {
  NodePlan plan = {steps_of(fields, overridden), integers(fields, "inputs"), integers(fields, "outputs"),
                   integers(fields, "saved"), integers(fields, "constant")};
  for (const auto& [name, value] : fields["gradients"].cast<Fields>())
    plan.gradients.emplace_back(name, constant(value));
  return [plan](Numbered& tensors) {
    Tensors inputs;
    for (int64_t number : plan.inputs) inputs.push_back(tensors[number]);
    std::vector<Tensor> outputs = Repeated::apply(at::TensorList(inputs), &plan, &tensors);
    for (size_t i = 0; i < outputs.size(); ++i) tensors[plan.outputs[i]] = std::move(outputs[i]);
  };
}

inline std::vector<Step> steps_of(const Fields& fields, const Overridden& overridden) {
  std::vector<Step> steps;
  for (const Fields& step : fields["steps"].cast<ffi::Array<Fields>>()) {
    auto kind = step["kind"].cast<std::string>();
    steps.push_back(kind == "kernel" ? kernel_step(step)
                    : kind == "node" ? node_step(step, overridden)
                                     : operator_step(step, overridden, kind == "stock"));
  }
  return steps;
}

struct Plan {
  std::vector<Step> steps;
  std::vector<Value> results;
  std::vector<int64_t*> counters;  // Each call adds 1 to these.
};

}  // namespace topi_ext
