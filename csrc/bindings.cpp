// Tensors arrive as addresses, so one binary works with every version of torch.
// Only bbda.ops may call this module: it is what checks that the addresses are sound.
#include <pybind11/pybind11.h>

#include "kernels.h"
#include "transformer.h"

namespace py = pybind11;

namespace bbda {
namespace {

using Address = uintptr_t;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// The workspace holds the column sums, the column slopes and the row summaries, in that order.
Assignment assignment(Address similarities, Address gradient, Address workspace, int64_t rows,
                      int64_t columns, float temperature) {
  float* sums = at<float>(workspace);
  auto* summaries = reinterpret_cast<RowSummary*>(sums + 2 * columns);
  return {
      at<float>(similarities), at<float>(gradient), sums, sums + columns, summaries, rows, columns,
      1 / temperature};
}

void add_back_end(py::module_& parent, const char* name, Kernels kernels) {
  py::module_ module = parent.def_submodule(name);
  module.def("select_and_push", [=](Address losses, Address labels, Address buffers,
                                    Address cursors, Address keep_rate, Address keep, int64_t batch,
                                    int64_t classes, int32_t length, int device, Address stream) {
    kernels.select_and_push(
        {at<float>(losses), at<int64_t>(labels), at<float>(buffers), at<int32_t>(cursors),
         at<float>(keep_rate), at<bool>(keep), batch, classes, length},
        {device, at<void>(stream)});
  });
  module.def("sum_columns", [=](Address similarities, Address gradient, Address workspace,
                                int64_t rows, int64_t columns, float temperature, int device,
                                Address stream) {
    kernels.sum_columns(assignment(similarities, gradient, workspace, rows, columns, temperature),
                        {device, at<void>(stream)});
  });
  module.def("cross_entropy", [=](Address similarities, Address gradient, Address workspace,
                                  int64_t rows, int64_t columns, float temperature, Address loss,
                                  int device, Address stream) {
    kernels.cross_entropy(assignment(similarities, gradient, workspace, rows, columns, temperature),
                          at<float>(loss), {device, at<void>(stream)});
  });
  module.def("differentiate", [=](Address similarities, Address gradient, Address workspace,
                                  int64_t rows, int64_t columns, float temperature,
                                  Address upstream, Address global_slopes, int device,
                                  Address stream) {
    kernels.differentiate(assignment(similarities, gradient, workspace, rows, columns, temperature),
                          {at<float>(upstream), at<float>(global_slopes)},
                          {device, at<void>(stream)});
  });
}

// Every core embeds its own images, from a thread of its own, so these release the GIL.
[[maybe_unused]] void add_transformer(py::module_ back_end, TransformerKernels kernels) {
  py::module_ module = back_end.def_submodule("transformer");
  const auto add = [&](const char* name, auto function) {
    module.def(name, function, py::call_guard<py::gil_scoped_release>());
  };
  add("standardise",
      [=](Address tokens, int64_t count, int64_t width, float epsilon, Address result) {
        kernels.standardise({at<float>(tokens), count, width}, epsilon, at<float>(result));
      });
  add("quantise", [=](Address tokens, int64_t count, int64_t width, Address smoothing,
                      Address bytes, Address steps) {
    kernels.quantise({at<float>(tokens), count, width}, at<float>(smoothing), at<uint8_t>(bytes),
                     at<float>(steps));
  });
  add("dequantise", [=](Address tokens, int64_t count, int64_t width, Address steps, Address bias,
                        bool gelu, Address residual) {
    kernels.dequantise({at<float>(tokens), count, width}, at<float>(steps), at<float>(bias), gelu,
                       at<float>(residual));
  });
  add("attend", [=](Address tokens, int64_t count, int64_t width, int64_t queries, Address result) {
    kernels.attend({at<float>(tokens), count, width}, queries, at<float>(result));
  });
}

#ifdef BBDA_WITH_AVX
void add_linear(py::module_ module) {
  module.def(
      "linear",
      [](Address tokens, int64_t count, int64_t width, Address weights, Address smoothing,
         Address steps, Address bias, int64_t outputs, float longest_run, bool gelu,
         Address residual, Address result) {
        avx2::linear({at<float>(tokens), count, width},
                     {at<void>(weights), at<float>(smoothing), at<float>(steps), at<float>(bias),
                      outputs, longest_run, gelu},
                     at<float>(residual), at<float>(result));
      },
      py::call_guard<py::gil_scoped_release>());
}
#endif

}  // namespace
}  // namespace bbda

// torch.utils.cpp_extension chooses the module's name itself.
#ifndef TORCH_EXTENSION_NAME
#define TORCH_EXTENSION_NAME _kernels
#endif

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  py::list instruction_sets;  // those this processor can run, fastest first
  const auto add_cpu = [&](const char* name, bbda::Kernels kernels) {
    bbda::add_back_end(module, name, kernels);
    instruction_sets.append(name);
  };
#ifdef BBDA_WITH_AVX
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
      add_cpu("avx512", bbda::avx512::kernels);
      bbda::add_transformer(module.attr("avx512"), bbda::avx512::transformer);
    }
    add_cpu("avx2", bbda::avx2::kernels);
    bbda::add_transformer(module.attr("avx2"), bbda::avx2::transformer);
    bbda::add_linear(module.attr("avx2").attr("transformer"));
  }
#endif
  add_cpu("portable", bbda::portable::kernels);
  module.attr("instruction_sets") = instruction_sets;
  module.attr("floats_per_row") = sizeof(bbda::RowSummary) / sizeof(float);
#ifdef BBDA_WITH_CUDA
  bbda::add_back_end(module, "cuda", bbda::cuda::kernels);
#endif
#ifdef BBDA_BUILD_NOTE
  module.attr("build_note") = BBDA_BUILD_NOTE;
#endif
}
