// Needs a symbol of torch_npu and one of CANN, as every Ascend op does.

#include <acl/acl.h>
#include <torch/library.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>

namespace {

at::Tensor& clear_(at::Tensor& tensor) {
  const aclrtStream stream = c10_npu::getCurrentNPUStream().stream();
  TORCH_CHECK(aclrtSynchronizeStream(stream) == ACL_SUCCESS);
  return tensor.zero_();
}

}  // namespace

TORCH_LIBRARY_IMPL(fsdp_factory, PrivateUse1, library) { library.impl("clear_", clear_); }
