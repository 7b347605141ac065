// A PrivateUse1 backend whose primitives run the CPU's kernels on the same memory.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <chrono>
#include <cstring>

using namespace c10;
using at::Tensor;

namespace {

constexpr auto SIM = DeviceType::PrivateUse1;
const Device DEV(SIM, 0);
std::atomic<const char*> lost{nullptr};  // the error that every later call repeats
thread_local bool has_bad_launch = false;  // as `cudaGetLastError` has it, for each thread
std::atomic<int64_t> waits{0};  // how often the host has waited for the device
std::atomic<int64_t> held{0}, peak{0}, limit{INT64_MAX};  // bytes
bool has_double = true;
bool gives_default_generator = false;  // once, since Python has no other way to get hold of it

void require_alive() { TORCH_CHECK(!lost, "sim error: ", lost.load()); }

// Only a launch of a kernel reads this error. A copy, a memset or a wait does not.
void require_good_launch() {
  TORCH_CHECK(!std::exchange(has_bad_launch, false), "sim error: invalid configuration argument");
}

[[noreturn]] void refuse(const std::string& text) { TORCH_CHECK(false, text); }

void require_dtype(ScalarType dtype) {
  TORCH_CHECK_TYPE(has_double || (dtype != kDouble && dtype != kComplexDouble),
                   "sim doesn't support float64, as MPS");
}

// Memory: counted, limited, and handed out dirty.

struct Block {
  DataPtr host;
  int64_t bytes;
};

DataPtr counted(DataPtr host, int64_t bytes) {
  TORCH_CHECK_WITH(OutOfMemoryError, held + bytes <= limit, "sim out of memory");
  peak = std::max<int64_t>(peak, held += bytes);
  void* data = host.get();
  auto free = [](void* p) {
    held -= ((Block*)p)->bytes;
    delete (Block*)p;
  };
  return {data, new Block{std::move(host), bytes}, free, DEV};
}

struct Memory : Allocator {
  DataPtr allocate(size_t n) override {
    auto block = counted(GetCPUAllocator()->allocate(n), n);
    if (n && n < (1 << 26))
      std::memset(block.get(), at::globalContext().deterministicAlgorithms() ? 0xff : 0x5b, n);
    return block;
  }

  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
} memory;

// Random numbers: a CPU generator, which draws other numbers from the same seed.

struct Random : GeneratorImpl {
  static constexpr uint64_t OTHER = 0x5bd1e995;
  at::Generator host = at::detail::createCPUGenerator();

  Random() : GeneratorImpl(DEV, DispatchKeySet(DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ OTHER); }

  uint64_t current_seed() const override { return host.current_seed() ^ OTHER; }

  uint64_t seed() override { return host.seed() ^ OTHER; }

  void set_offset(uint64_t) override {}

  uint64_t get_offset() const override { return 0; }

  void set_state(const TensorImpl& s) override { host.unsafeGetGeneratorImpl()->set_state(s); }

  intrusive_ptr<TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }

  Random* clone_impl() const override {
    auto* r = new Random;
    r->host = host.clone();
    return r;
  }
};

at::Generator& default_generator() {
  static auto* g = new at::Generator(at::make_generator<Random>());
  return *g;
}

at::Generator& host_of(const at::Generator& g) {
  return ((Random*)g.unsafeGetGeneratorImpl())->host;
}

// What torch asks of any backend: one device, and one stream.

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }

  bool isAvailable() const override { return true; }

  bool hasPrimaryContext(DeviceIndex) const override { return true; }

  DeviceIndex deviceCount() const override { return 1; }

  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }

  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    return default_generator();
  }

  at::Generator getNewGenerator(DeviceIndex) const override {
    return std::exchange(gives_default_generator, false) ? default_generator()
                                                         : at::make_generator<Random>();
  }

  void resizePrivateUse1Bytes(const Storage& s, size_t n) const override {
    auto fresh = memory.allocate(n);
    if (n && s.data()) std::memcpy(fresh.get(), s.data(), std::min(n, s.nbytes()));
    s.set_data_ptr_noswap(std::move(fresh));
    s.set_nbytes(n);
  }
};

struct Guard : impl::NoOpDeviceGuardImpl<SIM> {
  Device exchangeDevice(Device) const override { return DEV; }

  Device getDevice() const override { return DEV; }

  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, DEV); }

  Stream getDefaultStream(Device d) const override { return getStream(d); }

  Stream exchangeStream(Stream) const noexcept override { return getStream(DEV); }

  // An event holds the nanoseconds at which it was recorded.
  void record(void** event, const Stream&, const DeviceIndex, const EventFlag) const override {
    *event = (void*)std::chrono::steady_clock::now().time_since_epoch().count();
  }

  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    return ((int64_t)end - (int64_t)start) / 1e6;
  }

  void synchronizeEvent(void*) const override { synchronizeDevice(0); }

  void synchronizeStream(const Stream&) const override { synchronizeDevice(0); }

  void block(void*, const Stream&) const override {}

  bool queryEvent(void*) const override { return true; }

  void synchronizeDevice(const DeviceIndex) const override {
    waits++;
    require_alive();
  }
};

// Running a primitive: its tensors go `down` to the host, and its results come `up`.

void shape_like(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

Tensor twin(const Tensor& t, Storage storage, DispatchKey key) {
  auto made =
      at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), t.dtype());
  shape_like(made, t);
  made._set_conj(t.is_conj());
  made._set_neg(t.is_neg());
  return made;
}

// The CPU twins of one call's tensors, on the same memory.
struct Twins {
  std::vector<std::pair<Storage, Storage>> storages;  // on the device, on the host
  std::vector<std::pair<Tensor, Tensor>> tensors;

  Storage down(const Storage& s) {
    for (auto& [d, h] : storages)
      if (d.is_alias_of(s)) return h;
    DataPtr borrowed(const_cast<void*>(s.data()), Device(kCPU));
    Storage h(Storage::use_byte_size_t(), s.nbytes(), std::move(borrowed), GetCPUAllocator(),
              s.resizable());
    return storages.emplace_back(s, h).second;
  }

  Tensor down(const Tensor& t) {
    for (auto& [d, h] : tensors)
      if (d.is_same(t)) return h;
    return tensors.emplace_back(t, twin(t, down(t.storage()), DispatchKey::CPU)).second;
  }

  static void take(const Storage& d, const Storage& h) {
    DataPtr borrowed(const_cast<void*>(h.data()), Device(kCPU));
    d.set_data_ptr_noswap(counted(h.set_data_ptr(std::move(borrowed)), h.nbytes()));
    d.set_nbytes(h.nbytes());
  }

  Storage up(const Storage& s) {
    for (auto& [d, h] : storages)
      if (h.is_alias_of(s)) return d;
    Storage d(Storage::use_byte_size_t(), 0, &memory, true);
    take(d, s);
    return storages.emplace_back(d, s).first;
  }

  Tensor up(const Tensor& t, const std::vector<Tensor>& given) {
    if (!t.defined()) return t;
    for (auto& [d, h] : tensors)
      if (h.is_same(t)) return d;
    for (auto& each : given)
      if (each.is_same(t)) return t;
    TORCH_CHECK_NOT_IMPLEMENTED(t.layout() == kStrided, "sim has no sparse tensors");
    return twin(t, up(t.storage()), DispatchKey::PrivateUse1);
  }

  void settle() {  // after resize_, set_ and out=
    for (auto& [d, h] : storages)
      if (d.data() != h.data()) take(d, h);
    for (auto& [d, h] : tensors) {
      if (auto s = up(h.storage()); !s.is_alias_of(d.storage()))
        d.unsafeGetTensorImpl()->set_storage_keep_dtype(s);
      if (d.sizes() != h.sizes() || d.strides() != h.strides() ||
          d.storage_offset() != h.storage_offset())
        shape_like(d, h);
    }
  }
};

bool contains_any(const std::string& text, std::initializer_list<const char*> parts) {
  for (auto part : parts)
    if (text.find(part) != std::string::npos) return true;
  return false;
}

void run_on_host(const OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  auto& name = schema.name();
  auto& formal = schema.arguments();
  bool is_copy = name == "aten::copy_", is_view = schema.returns().size() == 1 &&
                                                  schema.returns()[0].alias_info() &&
                                                  !schema.returns()[0].alias_info()->isWrite();
  if (!is_view) require_alive();
  bool reads_back = name == "aten::_local_scalar_dense" || name == "aten::equal" ||
                    (is_copy && (*stack)[stack->size() - formal.size()].toTensor().is_cpu());
  waits += reads_back;
  if (!is_view && !is_copy && !reads_back && name != "aten::zero_") require_good_launch();
  Twins twins;
  std::vector<Tensor> on_cpu;
  bool seeded = false;
  for (size_t i = 0; i < formal.size(); i++) {
    IValue& value = (*stack)[stack->size() - formal.size() + i];
    auto down = [&](const Tensor& t) {
      if (!t.defined()) return t;
      if (!t.is_cpu()) return twins.down(t);
      bool written = formal[i].alias_info() && formal[i].alias_info()->isWrite();
      bool is_index =
          formal[i].name() == "indices" && contains_any(name, {"::index", "_index_put"});
      bool is_host = contains_any(name, {"ctc_loss", "pack_padded", "is_set_to"});
      if (!is_copy && !is_index && !is_host && (t.dim() || written))
        refuse(str("Expected all tensors to be on the same device, but found sim:0 and cpu! (",
                   name, ", argument ", formal[i].name(), ")"));
      return on_cpu.emplace_back(t);
    };
    if (value.isTensor())
      value = down(value.toTensor());
    else if (value.isTensorList()) {
      List<Tensor> list;
      for (auto& t : value.toTensorVector()) list.push_back(down(t));
      value = list;
    } else if (value.isOptionalTensorList()) {
      List<std::optional<Tensor>> list;
      for (auto& t : value.toOptionalTensorVector())
        list.push_back(t ? std::optional(down(*t)) : t);
      value = list;
    } else if (value.isDevice())
      value = Device(kCPU);
    else if (value.isStorage()) {
      if (value.toStorage().device_type() != SIM) refuse("a CPU storage for a sim tensor");
      value = twins.down(value.toStorage());
    } else if (formal[i].name() == "generator") {
      auto g = value.isNone() ? default_generator() : value.toGenerator();
      if (g.device().type() != SIM)
        refuse("Expected a 'sim' device type for generator but found 'cpu'");
      value = host_of(g);
      seeded = true;
    }
  }
  // A kernel without a generator argument draws from the CPU's, so the two trade states meanwhile.
  bool trades = !seeded && op.hasTag(at::Tag::nondeterministic_seeded);
  auto trade = [&] {
    if (!trades) return;
    auto cpu = at::detail::getDefaultCPUGenerator(), own = host_of(default_generator());
    auto state = cpu.get_state();
    cpu.set_state(own.get_state());
    own.set_state(state);
  };
  trade();
  try {
    impl::ExcludeDispatchKeyGuard below(autograd_dispatch_keyset_with_ADInplaceOrView |
                                        autocast_dispatch_keyset | python_ks);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  } catch (const c10::Error& error) {
    trade();
    auto& text = error.msg();
    // CUDA checks shapes on the host, and values inside the kernel, where a failure is for good.
    bool checks_values =
        contains_any(name, {"index", "gather", "scatter", "take", "put", "embedding", "nll_loss",
                            "margin_loss", "binary_cross_entropy", "multinomial", "bernoulli",
                            "poisson", "assert_async", "max_unpool", "repeat_interleave"});
    bool is_value = contains_any(
        text, {"out of bounds", "out of range", "out of DATA bounds", "between 0 and 1",
               "p_in >= 0", "probability tensor", "invalid max index",
               "Number of elements of source", "can not be negative", "valid range"});
    if (!checks_values || !is_value ||
        contains_any(text, {"Dimension out of range", "with size 0"}))
      throw;
    lost = "device-side assert triggered";
    refuse("sim error: device-side assert triggered (" + name + ": " + text + ")");
  }
  trade();
  twins.settle();
  for (size_t i = stack->size() - schema.returns().size(); i < stack->size(); i++) {
    IValue& value = (*stack)[i];
    if (value.isTensor())
      value = twins.up(value.toTensor(), on_cpu);
    else if (value.isTensorList()) {
      List<Tensor> list;
      for (auto& t : value.toTensorVector()) list.push_back(twins.up(t, on_cpu));
      value = list;
    }
  }
}

Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
             std::optional<Device> device, std::optional<bool>,
             std::optional<MemoryFormat> format) {
  TORCH_CHECK(!device || device->index() < 1, "sim error: invalid device ordinal");
  require_dtype(dtype_or_default(dtype));
  return at::detail::empty_generic(size, &memory, DispatchKeySet(DispatchKey::PrivateUse1),
                                   dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                     std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  TORCH_CHECK(!device || device->index() < 1, "sim error: invalid device ordinal");
  require_dtype(dtype_or_default(dtype));
  return at::detail::empty_strided_generic(
      size, stride, &memory, DispatchKeySet(DispatchKey::PrivateUse1), dtype_or_default(dtype));
}
}  // namespace

extern "C" {
// `names` are the primitives to run on the host, and end in a null pointer.
void sim_install(const char** names) {
  SetAllocator(SIM, &memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  new impl::DeviceGuardImplRegistrar(SIM, new Guard);
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1, __FILE__,
                                  __LINE__);
  aten->impl("empty.memory_format", empty);
  aten->impl("empty_strided", empty_strided);
  for (; *names; names++)
    aten->impl(*names, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  gives_default_generator = true;
}

// Sets or reads one quantity.
int64_t sim_control(const char* what, int64_t value) {
  std::string w = what;
  if (w == "lose") lost = "an illegal memory access was encountered";
  if (w == "load" && value % 16) lost = "misaligned address";
  if (w == "launch" && (value < 1 || value > 65535)) has_bad_launch = true;
  if (w == "recover") lost = nullptr;
  if (w == "waits") return waits;
  if (w == "float64") has_double = value;
  if (w == "limit") limit = value;
  if (w == "reset peak") peak = held.load();
  return w == "held" ? held.load() : w == "peak" ? peak.load() : 0;
}
}
