// A CUDA device for torch's CPU build. Its tensors lie in main memory, and each operation on them
// is checked by CUDA's rules and then given to the CPU's kernel.
//
// Python cannot do this: autograd asks C++ for the device's streams, and aborts without them.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
#include <torch/headeronly/version.h>

#include <atomic>
#include <set>

namespace {

using at::Tensor;
using c10::Device;
using c10::IValue;
using c10::Storage;
using c10::Stream;
using Names = std::set<std::string>;

const Device GPU(c10::kCUDA, 0);
const c10::DispatchKeySet CPU_KERNEL(c10::DispatchKey::CPU);

bool is_plugged_in = false, has_bf16 = false;
void (*note_wait)(const char*) = nullptr;
at::Generator default_generator;

// Memory. A storage on the device owns one on the host, which has the numbers.

std::atomic<int64_t> capacity, allocated, peak;

struct Block {
  Storage host;
  int64_t bytes;
  ~Block() { allocated -= bytes; }
};

c10::DataPtr claim(const Storage& host) {
  int64_t bytes = (host.nbytes() + 511) / 512 * 512;  // The caching allocator rounds like this.
  TORCH_CHECK_WITH(OutOfMemoryError, allocated + bytes <= capacity,
                   "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
  peak = std::max<int64_t>(peak, allocated += bytes);
  auto release = [](void* block) { delete static_cast<Block*>(block); };
  return {host.mutable_data(), new Block{host, bytes}, release, GPU};
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    return claim(Storage({}, bytes, c10::GetCPUAllocator(), true));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;

const Storage& host_of(const Storage& device) {
  return static_cast<Block*>(device.data_ptr().get_context())->host;
}

Storage adopt(const Storage& host) {
  return Storage({}, host.nbytes(), claim(host), &allocator, true);
}

auto layout_of(const Tensor& tensor) {
  return std::tuple(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

void lay_out_like(const Tensor& tensor, const Tensor& like) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
}

Tensor in_storage(const Tensor& like, Storage storage) {
  auto key = storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), like.dtype());
  lay_out_like(tensor, like);
  return tensor;
}

Tensor on_host(const Tensor& tensor) {
  return tensor.is_cuda() ? in_storage(tensor, host_of(tensor.storage())) : tensor;
}

Tensor on_device(const Tensor& tensor) { return in_storage(tensor, adopt(tensor.storage())); }

// Operations

template <typename Change>
IValue each_tensor(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, each_tensor(list.get(i), change));
  return list;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool is_half(const IValue& value) {
  return value.isTensor() && c10::isReducedFloatingType(value.toTensor().scalar_type());
}

// CUDA takes a number from the host, and indices too, but those it has to copy.
void check_devices_and_waits(const c10::OperatorHandle& op, const torch::jit::Stack& arguments) {
  static const Names indexing{"aten::index", "aten::_index_put_impl_"};
  const auto& schema = op.schema();
  bool is_indexing = indexing.count(schema.name());
  bool waits = op.hasTag(at::Tag::data_dependent_output) ||
               (op.hasTag(at::Tag::dynamic_output_shape) && !is_indexing);
  for (size_t i = 0; i < arguments.size(); i++) {
    const auto& argument = schema.arguments()[i];
    if (argument.name() == "output_size" && !arguments[i].isNone()) waits = false;
    each_tensor(arguments[i], [&](const Tensor& tensor) {
      bool is_index = is_indexing && argument.name() == "indices";
      bool is_number = tensor.dim() == 0 && !is_written(argument);
      TORCH_CHECK(tensor.is_cuda() || is_index || is_number,
                  "Expected all tensors to be on the same device, but ", schema.name(), " got `",
                  argument.name(), "` on ", tensor.device(), " and others on ", GPU);
      waits |= is_index && (!tensor.is_cuda() || tensor.scalar_type() == at::kBool);
      return tensor;
    });
  }
  if (waits) note_wait(schema.name().c_str());
}

// Some kernels take no generator, so the CPU's own takes on the state of the device's meanwhile.
struct DrawingFrom {
  at::Generator device, host = at::detail::getDefaultCPUGenerator();
  explicit DrawingFrom(at::Generator generator) : device(std::move(generator)) { swap(); }
  ~DrawingFrom() { swap(); }
  void swap() {
    auto state = host.get_state();
    host.set_state(device.get_state());
    device.set_state(state);
  }
};

// Tensor cores add up in fp32 and round once. A CPU's products in half precision are also slow.
void multiply_in_fp32(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  auto dtype = stack[0].toTensor().scalar_type();
  TORCH_CHECK(has_bf16 || dtype != at::kBFloat16, "This GPU only emulates products in bf16.");
  Tensor result;
  for (size_t i = 0; i < stack.size(); i++) {
    if (!stack[i].isTensor()) continue;
    Tensor tensor = stack[i].toTensor();
    TORCH_CHECK(tensor.scalar_type() == dtype, op.schema().name(), " expected ", dtype,
                " but got ", tensor.scalar_type());
    if (is_written(op.schema().arguments()[i])) result = tensor;
    stack[i] = tensor.to(at::kFloat);
  }
  op.redispatchBoxed(CPU_KERNEL, &stack);
  Tensor product = stack[0].toTensor();
  stack[0] = result.defined() ? result.resize_(product.sizes()).copy_(product) : product.to(dtype);
}

void compute(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  static const Names products{"aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm",
                              "aten::baddbmm", "aten::baddbmm_"};
  static const Names softmax{"aten::_softmax", "aten::_log_softmax"};
  static const Names softmax_backward{"aten::_softmax_backward_data",
                                      "aten::_log_softmax_backward_data"};
  const auto& name = op.schema().name();
  if (products.count(name) && is_half(stack[0])) return multiply_in_fp32(op, stack);
  if (name == "aten::histc") stack[0] = stack[0].toTensor().to(at::kFloat);  // CUDA takes integers.
  // Only CUDA's softmax goes from fp16 to fp32, and back again in its backward pass.
  if (softmax.count(name) && stack[2].toBool()) {
    stack[0] = stack[0].toTensor().to(at::kFloat);
    stack[2] = false;
  }
  if (!softmax_backward.count(name)) return op.redispatchBoxed(CPU_KERNEL, &stack);
  auto dtype = stack[3].toScalarType();
  stack[3] = stack[0].toTensor().scalar_type();
  op.redispatchBoxed(CPU_KERNEL, &stack);
  stack[0] = stack[0].toTensor().to(dtype);
}

// It takes one operation's tensors to the host, and brings back what became of them.
struct Visit {
  std::vector<std::pair<Tensor, Tensor>> tensors;  // Each is on the device, and on the host.
  std::vector<Storage> storages;

  IValue go(const IValue& value) {
    if (value.isDevice()) return Device(c10::kCPU);
    if (value.isStorage()) return host_of(storages.emplace_back(value.toStorage()));
    return each_tensor(value, [&](const Tensor& tensor) {
      if (!tensor.is_cuda()) return tensor;
      storages.push_back(tensor.storage());
      return tensors.emplace_back(tensor, on_host(tensor)).second;
    });
  }

  Storage storage_for(const Storage& host) {
    for (auto& storage : storages) {
      if (!host_of(storage).is_alias_of(host)) continue;
      if (storage.nbytes() != host.nbytes()) {  // It has been resized.
        storage.set_data_ptr_noswap(claim(host));
        storage.set_nbytes(host.nbytes());
      }
      return storage;
    }
    return storages.emplace_back(adopt(host));
  }

  Tensor come_back(const Tensor& result) {
    for (auto& [device, host] : tensors) {
      if (!host.is_same(result)) continue;
      auto storage = storage_for(host.storage());
      if (!storage.is_alias_of(device.storage())) {
        device.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      }
      if (layout_of(device) != layout_of(host)) lay_out_like(device, host);
      return device;
    }
    return in_storage(result, storage_for(result.storage()));
  }
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  TORCH_CHECK(is_plugged_in, "The stand-in GPU is not plugged in.");
  auto arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  check_devices_and_waits(op, arguments);
  Visit visit;
  auto generator = default_generator;
  for (auto& argument : arguments) {
    if (argument.isGenerator()) {
      generator = argument.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator");
    }
    argument = argument.isGenerator() ? IValue() : visit.go(argument);
  }
  {
    std::optional<DrawingFrom> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
    compute(op, arguments);
  }
  for (auto& result : arguments) {
    stack->push_back(each_tensor(result, [&](const Tensor& x) { return visit.come_back(x); }));
  }
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_cuda() != from.is_cuda() && !non_blocking && to.numel()) note_wait("aten::copy_");
  on_host(to).copy_(on_host(from));
  return to;
}

// `scaled_dot_product_attention` falls back on plain products for what the kernel cannot take.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor&,
                         const std::optional<Tensor>&, double, bool, std::optional<double>, bool) {
  bool suits = query.dim() == 4 && query.size(1) == key.size(1) && query.stride(3) == 1 &&
               query.size(3) * query.itemsize() % 16 == 0 &&
               (has_bf16 || query.scalar_type() != at::kBFloat16);
  return static_cast<int64_t>(suits ? at::SDPBackend::efficient_attention : at::SDPBackend::math);
}

// What torch asks of a device. There is one stream, whose work is always done.

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return is_plugged_in; }
  Device getDevice() const override { return GPU; }
  Device exchangeDevice(Device device) const override { return setDevice(device), GPU; }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() <= 0, "CUDA error: invalid device ordinal");
  }
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device) const override { return getStream(GPU); }
  Stream exchangeStream(Stream) const override { return getStream(GPU); }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override { note_wait("synchronize"); }
#if TORCH_VERSION_MINOR > 10
  bool isStreamCapturing(const Stream&) const override { return false; }
#endif
} guard;

struct Generator : at::CPUGeneratorImpl {
  Generator() { device_ = GPU; }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return is_plugged_in; }
  bool isAvailable() const override { return is_plugged_in; }
  bool hasCUDA() const override { return is_plugged_in; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return is_plugged_in; }
  c10::DeviceIndex deviceCount() const override { return is_plugged_in; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::make_generator<Generator>();
  }
};

void plug_in(int64_t memory, bool bf16, at::Generator generator, int64_t on_wait) {
  capacity = memory, has_bf16 = bf16, default_generator = std::move(generator);
  note_wait = reinterpret_cast<decltype(note_wait)>(on_wait);
  // Compiling puts a guard of its own in this place, if it finds no device there.
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, &guard);
  is_plugged_in = true;
}

}  // namespace

TORCH_LIBRARY(stand_in_gpu, library) {
  // Importing torch has made its hooks, which say that there is no CUDA. Ours take their place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::SetAllocator(c10::kCUDA, &allocator);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);

  library.def("plug_in", plug_in);
  library.def("unplug", [] { is_plugged_in = false; });
  library.def("allocated", []() -> int64_t { return allocated; });
  library.def("peak", []() -> int64_t { return peak; });
  library.def("reset_peak", [] { peak = allocated.load(); });
  library.def("on_host", on_host);
  library.def("on_device", on_device);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("copy_", copy);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (name.getNamespace() == "aten" && op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
      auto kernel = torch::CppFunction::makeFromBoxedFunction<run_on_host>();
      library.impl(c10::toString(name).c_str(), std::move(kernel));
    }
  }
}
