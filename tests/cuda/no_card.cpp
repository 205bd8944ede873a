// The least that autograd asks of CUDA, for a CPU build of PyTorch whose "cuda" tensors are fake.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

using Base = c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>;

// The base class refuses streams and events. Here there is one stream, on which everything has always finished.
struct OneIdleStream final : Base {
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  void block(void* /*event*/, const c10::Stream&) const override {}
  void record(void** /*event*/, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
};

C10_REGISTER_GUARD_IMPL(CUDA, OneIdleStream);

}  // namespace

namespace at {

// The registry is searched for this class name once, when torch is imported.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  void init() const override {}
};

REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
