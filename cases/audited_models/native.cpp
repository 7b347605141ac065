// A C++ autograd function with a wrong backward, and a launch that autograd does not see.

#include <torch/extension.h>

using torch::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::tensor_list;

struct Square : torch::autograd::Function<Square> {
  static Tensor forward(AutogradContext* ctx, Tensor x) {
    ctx->save_for_backward({x});
    return x * x;
  }

  static tensor_list backward(AutogradContext* ctx, tensor_list cotangents) {
    return {cotangents[0] * ctx->get_saved_variables()[0]};  // the factor 2 is missing
  }
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("square", [](Tensor x) { return Square::apply(x); });
  module.def("double_in_place", [](Tensor x) { x.variable_data().mul_(2); });
}
