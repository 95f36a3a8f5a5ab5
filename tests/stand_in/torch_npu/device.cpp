// A torch device whose memory is the host's. Its kernels are the CPU's, behind the checks of an Ascend chip.
// Everything is synchronous, so streams and events have nothing to do.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <cstring>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IntArrayRef;
using c10::Stream;
using std::optional;

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex kDeviceCount = 8;

thread_local DeviceIndex current_index = 0;

struct Memory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    if (bytes) std::memset(data, 0xff, bytes);  // NaN in every floating type
    return {data, data, &c10::free_cpu, Device(kNpu, current_index)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override { return {}; }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override {}
} memory;

struct Selection final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNpu; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return {kNpu, current_index}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  bool queryEvent(void*) const override { return true; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

void resize_storage(const c10::Storage& storage, size_t bytes) {
  const c10::DeviceGuard guard(storage.device());
  auto fresh = memory.allocate(bytes);
  if (const size_t kept = std::min(bytes, storage.nbytes())) std::memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

at::Generator& device_generator() {
  static at::Generator generator = at::detail::createCPUGenerator(1);
  return generator;
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return device_generator(); }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  bool isPinnedPtr(const void*) const override { return true; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

// A CPU tensor over the same bytes, which keeps them alive.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto* owner = new c10::Storage(tensor.storage());
  const auto release = [](void* storage) { delete static_cast<c10::Storage*>(storage); };
  c10::DataPtr data(owner->mutable_data(), owner, release, c10::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), owner->nbytes(), std::move(data));
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  return view;
}

c10::ScalarType supported(optional<c10::ScalarType> wanted) {
  const auto dtype = c10::dtype_or_default(wanted);
  TORCH_CHECK(dtype != c10::kDouble && dtype != c10::kComplexDouble, "an NPU has no ", dtype);
  return dtype;
}

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>,
             optional<Device> device, optional<bool>, optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &memory, kKeys, supported(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<Device> device, optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &memory, kKeys, supported(dtype));
}

const Tensor& resize_(const Tensor& tensor, IntArrayRef sizes, optional<c10::MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  return tensor;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  if (!target.numel()) return target;
  for (const Tensor& tensor : {source, target}) {
    TORCH_CHECK(tensor.storage().nbytes(), "a tensor is used after its memory was freed");
  }
  on_host(target).copy_(on_host(source));
  return target;
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  return copy_from(source, target.resize_(source.sizes()), false);
}

Tensor& set_storage_(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                     IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_sizes_contiguous(sizes);
  impl->set_sizes_and_strides(sizes, strides.empty() ? impl->strides().vec() : strides.vec(), offset);
  return tensor;
}

void require_one_device(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  optional<Device> first;
  const auto visit = [&](const Tensor& tensor) {
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) return;
    if (!first) first = tensor.device();
    TORCH_CHECK(tensor.device() == *first, op.schema().name(), " got tensors on ", *first, " and ",
                tensor.device());
  };
  // Lists of optional tensors are indices, which may stay on the host.
  for (const auto& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (argument.isTensor()) visit(argument.toTensor());
    if (argument.isTensorList()) {
      for (const Tensor& tensor : argument.toTensorVector()) visit(tensor);
    }
  }
}

void swap_generators() {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  const Tensor state = host.get_state();
  host.set_state(device_generator().get_state());
  device_generator().set_state(state);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  require_one_device(op, *stack);
  const bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  if (draws) swap_generators();
  const auto restore = c10::make_scope_exit([draws] {
    if (draws) swap_generators();
  });
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

const bool registered = [] {
  c10::SetAllocator(kNpu, &memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Selection);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// What touches storage cannot go through a copy on the CPU.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  namespace native = at::native;
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("record_stream", [](Tensor&, Stream) {});
  library.impl("set_.source_Storage_storage_offset", set_storage_);
  library.impl("set_.source_Storage", [](Tensor& tensor, c10::Storage storage) -> Tensor& {
    return native::set_(tensor, std::move(storage));
  });
  library.impl("set_.source_Tensor", native::set_tensor_);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("unfold", native::unfold);
  library.impl("view_as_real", native::view_as_real);
  library.impl("view_as_complex", native::view_as_complex);
}

// Autocast is allowed, and casts nothing.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY(stand_in, library) {
  library.def("on_host(Tensor tensor) -> Tensor");
  library.impl("on_host", c10::DispatchKey::CompositeExplicitAutograd, on_host);
  library.def("rng_state", [] { return device_generator().get_state(); });
  library.def("set_rng_state", [](const Tensor& state) { device_generator().set_state(state); });
}
