// The module kvplug._native; kvplug/_native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "checksum.h"
#include "cpu_executor.h"
#include "dma_copies.h"
#include "float_filter.h"
#include "host_memory.h"
#include "kernel_body.h"
#include "key_bindings.h"
#include "numa.h"

#ifdef KVPLUG_WITH_CUDA
#include "gpu_executor.h"
#endif

namespace nb = nanobind;
using namespace nb::literals;
using namespace kvplug;

namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ConstBytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

constexpr uint64_t kDefaultPieceBytes = 32 << 20;
constexpr uint32_t kMostThreadBlocks = 1024;

// Keeps a Python buffer alive, and its mmap open, for as long as it may be pinned or copied to.
struct BufferMemory {
    BufferMemory(nb::object buffer, uint64_t piece_bytes)
        : buffer(buffer), bytes(nb::cast<Bytes>(buffer, false)), memory(bytes.data(), bytes.size(), piece_bytes) {}

    nb::object buffer;
    Bytes bytes;
    HostMemory memory;
};

uint32_t checked_thread_blocks(uint32_t count) {
    if (count == 0 || count > kMostThreadBlocks) throw std::invalid_argument("thread_blocks is out of range");
    return count;
}

uint64_t checksum_of(const std::vector<ConstBytes>& buffers) {
    std::vector<std::pair<const char*, uint64_t>> pieces;
    for (const auto& buffer : buffers) pieces.emplace_back(reinterpret_cast<const char*>(buffer.data()), buffer.size());
    const nb::gil_scoped_release released;
    return checksum(pieces);
}

std::pair<uint64_t, uint64_t> filtered_sizes(uint64_t length, unsigned width) {
    return {filtered_bytes(length, width) - exponent_bytes(length, width), exponent_bytes(length, width)};
}

void bind_filter(nb::module_& module) {
    module.def("filtered_sizes", &filtered_sizes, "length"_a, "width"_a);
    module.def("filter_floats",
               [](const ConstBytes& values, unsigned width, const Bytes& filtered) {
                   if (filtered.size() != filtered_bytes(values.size(), width)) throw std::invalid_argument("wrong size");
                   const nb::gil_scoped_release released;
                   filter_floats(values.data(), values.size(), width, filtered.data());
               },
               "values"_a.noconvert(), "width"_a, "filtered"_a.noconvert());
    module.def("unfilter_floats",
               [](const ConstBytes& rest, const ConstBytes& exponents, unsigned width, const Bytes& values) {
                   const nb::gil_scoped_release released;
                   unfilter_floats({rest.data(), rest.size()}, {exponents.data(), exponents.size()}, width, values.data(),
                                   values.size());
               },
               "rest"_a.noconvert(), "exponents"_a.noconvert(), "width"_a, "values"_a.noconvert());
}

nb::ndarray<nb::memview, uint8_t> map_aligned(int descriptor, uint64_t size) {
    auto* mapping = new AlignedMapping(descriptor, size);
    const nb::capsule owner(mapping, [](void* each) noexcept { delete static_cast<AlignedMapping*>(each); });
    return {mapping->address(), {size}, owner};
}

void bind_memory(nb::module_& module) {
    module.def("create_sealed_memory", &create_sealed_memory, "name"_a, "size"_a);
    module.def("map_aligned", &map_aligned, "descriptor"_a, "size"_a);
    module.def("allocate_huge_pages",
               [](BufferMemory& host, uint64_t offset, uint64_t length) { return host.memory.allocate_huge_pages(offset, length); },
               "memory"_a, "offset"_a, "length"_a, WithoutGil());
    nb::class_<BufferMemory>(module, "HostMemory")
        .def(nb::init<nb::object, uint64_t>(), "buffer"_a, "piece_bytes"_a = kDefaultPieceBytes)
        .def_ro("buffer", &BufferMemory::buffer)
        .def_prop_ro("address", [](const BufferMemory& self) { return self.memory.address(); })
        .def_prop_ro("size", [](const BufferMemory& self) { return self.memory.size(); })
        .def_prop_ro("pinned_bytes", [](const BufferMemory& self) { return self.memory.pinned_bytes(); })
        .def("fault_in", [](BufferMemory& self, uint64_t offset, uint64_t length) { self.memory.fault_in(offset, length); },
             "offset"_a, "length"_a, WithoutGil())
        .def("pin_next_piece", [](BufferMemory& self, int device) { self.memory.pin_next_piece(device); }, "device"_a,
             WithoutGil())
        .def("unpin_last_piece", [](BufferMemory& self) { self.memory.unpin_last_piece(); }, WithoutGil())
        .def("unpin", [](BufferMemory& self) { self.memory.unpin(); }, WithoutGil());

    nb::class_<BlockMemory>(module, "BlockMemory")
        .def(nb::init<const std::vector<BlockMemory::RegionSpec>&, uint64_t>(), "regions"_a, "block_count"_a);
}

void bind_numa(nb::module_& module) {
    module.def("bind_to_nodes", [](BufferMemory& host, const std::vector<unsigned>& nodes) { bind_to_nodes(host.memory, nodes); },
               "memory"_a, "nodes"_a);
    module.def("interleave_over_nodes", [](BufferMemory& host) { interleave_over_nodes(host.memory); }, "memory"_a);
    module.def("has_memory_policy", &has_memory_policy);
    module.def("reset_memory_policy", &reset_memory_policy);
}

const ChunkMemory& chunk_memory(nb::handle memory) {
#ifdef KVPLUG_WITH_CUDA
    if (nb::isinstance<DeviceMemory>(memory)) return nb::cast<const DeviceMemory&>(memory);
#endif
    if (!nb::isinstance<BufferMemory>(memory)) throw nb::type_error("expected HostMemory or DeviceMemory");
    return nb::cast<const BufferMemory&>(memory).memory;
}

void bind_plan(nb::module_& module) {
    nb::class_<SliceScheduler>(module, "SliceScheduler").def(nb::init<>());
    nb::class_<LayerProgress>(module, "LayerProgress")
        .def(nb::init<>())
        .def_prop_ro("reached", &LayerProgress::reached)
        .def("end", &LayerProgress::end)
        .def("wait", &LayerProgress::wait, "layer"_a, "seconds"_a, WithoutGil());
    nb::class_<Plan>(module, "Plan")
        .def("__init__",
             [](Plan* self, const BlockMemory& engine, std::vector<int64_t> blocks, nb::handle host,
                const std::vector<Extents>& chunks, bool to_host) {
                 new (self) Plan(engine, std::move(blocks), chunk_memory(host), chunks, to_host);
             },
             "engine"_a, "blocks"_a, "host"_a, "chunks"_a, "to_host"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>())
        .def("order_by_layer", &Plan::order_by_layer, "layers"_a)
        .def_prop_ro("mean_fragment_bytes", &Plan::mean_fragment_bytes)
        .def_prop_ro("mean_strided_bytes", &Plan::mean_strided_bytes)
        .def("run_on_cpu",
             [](const Plan& self, unsigned threads, const std::string& instruction_set, SliceScheduler* scheduler,
                LayerProgress* progress) {
                 run_on_cpu(self, threads, copy_function(instruction_set), scheduler, progress);
             },
             "threads"_a, "instruction_set"_a, "scheduler"_a = nb::none(), "progress"_a = nb::none(), WithoutGil())
        .def("run_kernel_on_cpu",
             [](const Plan& self, uint32_t thread_blocks) {
                 const uint32_t threads = checked_thread_blocks(thread_blocks) * kThreadsPerBlock;
                 for (uint32_t thread = 0; thread < threads; ++thread) run_kernel_thread(self.view(), thread, threads);
             },
             "thread_blocks"_a, WithoutGil())
        .def("dma_copies",
             [](const Plan& self, bool strided) {
                 std::vector<std::tuple<uintptr_t, uintptr_t, uint64_t, uint64_t, uint64_t, uint64_t>> copies;
                 for (const Span& span : self.spans) {
                     for_each_dma_copy(self, span, strided, [&](const DmaCopy& copy) {
                         copies.emplace_back(reinterpret_cast<uintptr_t>(copy.destination), reinterpret_cast<uintptr_t>(copy.source),
                                             copy.width, copy.rows, copy.destination_pitch, copy.source_pitch);
                     });
                 }
                 return copies;
             },
             "strided"_a);
}

void bind_gpu(nb::module_& module) {
#ifdef KVPLUG_WITH_CUDA
    module.attr("with_cuda") = true;
    module.def("free_gpu_memory", &free_gpu_memory, "device"_a, WithoutGil());
    nb::class_<DeviceMemory>(module, "DeviceMemory")
        .def(nb::init<int, uint64_t>(), "device"_a, "size"_a, WithoutGil())
        .def_prop_ro("address", [](const DeviceMemory& self) { return self.address(); })
        .def_prop_ro("size", [](const DeviceMemory& self) { return self.size(); })
        .def("make_current", &DeviceMemory::make_current, WithoutGil())
        .def("free", [](DeviceMemory& self) { self.free(); }, WithoutGil());
    nb::class_<LayerEvents, LayerProgress>(module, "LayerEvents")
        .def(nb::init<int, size_t>(), "device"_a, "layers"_a)
        .def("hold_stream",
             [](const LayerEvents& self, size_t layer, uintptr_t stream) { self.hold_stream(layer, reinterpret_cast<cudaStream_t>(stream)); },
             "layer"_a, "stream"_a);
    nb::class_<GpuExecutor>(module, "GpuExecutor")
        .def(nb::init<int, unsigned, bool>(), "device"_a, "most_runs"_a, "batches"_a, WithoutGil())
        .def("close", [](GpuExecutor& self) { self.close(); }, WithoutGil())
        .def("checksum",
             [](GpuExecutor& self, const DeviceMemory& memory, uint64_t length, uint32_t thread_blocks) {
                 return self.checksum(memory, length, checked_thread_blocks(thread_blocks));
             },
             "memory"_a, "length"_a, "thread_blocks"_a, WithoutGil())
        .def("run_dma",
             [](GpuExecutor& self, const Plan& plan, uintptr_t ready, bool strided, LayerEvents* layers) {
                 self.run_dma(plan, reinterpret_cast<cudaEvent_t>(ready), strided, layers);
             },
             "plan"_a, "ready"_a, "strided"_a, "layers"_a = nb::none(), WithoutGil())
        .def("run_kernel",
             [](GpuExecutor& self, const Plan& plan, uintptr_t ready, uint32_t thread_blocks, LayerEvents* layers) {
                 self.run_kernel(plan, reinterpret_cast<cudaEvent_t>(ready), checked_thread_blocks(thread_blocks), layers);
             },
             "plan"_a, "ready"_a, "thread_blocks"_a, "layers"_a = nb::none(), WithoutGil());
#else
    module.attr("with_cuda") = false;
#endif
}

}  // namespace

NB_MODULE(_native, module) {
    // An engine's tensors often live until the process ends; that is no leak to report.
    nb::set_leak_warnings(false);
    module.attr("SKIP_BLOCK") = kSkipBlock;
    module.def("instruction_sets", &instruction_sets);
    module.def("checksum", &checksum_of, "buffers"_a.noconvert());
    bind_keys(module);
    bind_filter(module);
    bind_memory(module);
    bind_numa(module);
    bind_plan(module);
    bind_gpu(module);
}
