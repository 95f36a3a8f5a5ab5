"""Every family on every layout gives the loss, norm and gradients of one process."""

import pytest

from .support import zoo
from .support.parity import assert_parity, lean_step, plain_step, reference_step, text_batches

pytestmark = pytest.mark.grid

LAYOUTS = {"1": (1, None), "2": (2, None), "3": (3, None), "4": (4, None), "2x2": (4, 2)}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", zoo.CAUSAL)
class TestParity:
    @pytest.mark.parametrize(("meta", "recompute"), [(True, True), (False, False)])
    def test_forward_backward(self, ranks, checkpoint, family, layout, meta, recompute):
        world, fsdp_size = LAYOUTS[layout]
        path, batches = checkpoint(family), text_batches(world, micro_batches=3)
        parallel = {"fsdp_size": fsdp_size, "recompute": recompute}
        steps = ranks(world).run(lean_step, path, batches, parallel, init_model_with_meta_device=meta)
        assert_parity(steps, reference_step(zoo.plain(path), batches))

    @pytest.mark.parametrize(("meta", "recompute"), [(True, False), (False, True)])
    def test_plain_backward(self, ranks, checkpoint, family, layout, meta, recompute):
        world, fsdp_size = LAYOUTS[layout]
        path, batches = checkpoint(family), text_batches(world, micro_batches=1)
        parallel = {"fsdp_size": fsdp_size, "recompute": recompute}
        steps = ranks(world).run(plain_step, path, batches, parallel, init_model_with_meta_device=meta)
        assert_parity(steps, reference_step(zoo.plain(path), batches))
