// What autograd and the dispatcher ask of a CUDA backend in C++, where Python cannot answer.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

extern "C" {
bool is_plugged_in = false;
}

namespace {
const c10::Device card(c10::kCUDA, 0);

// One device with one stream, whose work is done by the time a call returns.
struct OneCard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, card); }
  c10::Device getDevice() const override { return card; }
  c10::Device exchangeDevice(c10::Device) const override { return card; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
}  // namespace
C10_REGISTER_GUARD_IMPL(CUDA, OneCard);

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return is_plugged_in; }
  bool hasCUDA() const override { return is_plugged_in; }
  bool isAvailable() const override { return is_plugged_in; }
  bool hasPrimaryContext(DeviceIndex) const override { return is_plugged_in; }
  DeviceIndex deviceCount() const override { return is_plugged_in; }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at
