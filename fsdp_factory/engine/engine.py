"""The passes in their order, and the handle that users hold."""

import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.chain import Outermost
from fsdp_factory._base.compat.hf_models import extra_files
from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.compat.releases import warn_of_untested_releases
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.plans import ParallelEngineConfig
from fsdp_factory.features.models import with_features
from fsdp_factory.models.adapters.export import choose_export
from fsdp_factory.models.adapters.files import PREFIX
from fsdp_factory.models.adapters.inject import check_adapter_configs
from fsdp_factory.models.adapters.weights import AdaptedWeights
from fsdp_factory.models.adapters.wrappers import find_wrappers, inner_model, is_peft_model
from fsdp_factory.models.construct import drop_parameters
from fsdp_factory.models.hf_files.save import Saver
from fsdp_factory.models.loader import InitDevice, check_init_device
from fsdp_factory.models.origin import origin_of
from fsdp_factory.models.weights import ExistingWeights, NewWeights, Weights
from fsdp_factory.parallel.batches import share_batches
from fsdp_factory.parallel.compile import check_compiler, hide_passes
from fsdp_factory.parallel.dry_run.proxy import weightless_copy
from fsdp_factory.parallel.fp8.gather import apply_fp8_all_gather
from fsdp_factory.parallel.fsdp.lifecycle import FullySharded
from fsdp_factory.parallel.fsdp.shards import Shards
from fsdp_factory.parallel.generation import generate_in_step
from fsdp_factory.parallel.layout import Layout, resolve_layout
from fsdp_factory.parallel.mesh import Mesh
from fsdp_factory.parallel.modalities.apply import apply_modalities
from fsdp_factory.parallel.rng import seed_each_forward
from fsdp_factory.runtime.device import warn_of_slow_dtype
from fsdp_factory.runtime.lockstep import on_all_ranks
from fsdp_factory.runtime.ranks import join_ranks, require_agreement, together
from fsdp_factory.runtime.tracebacks import dump_on_sigusr1
from fsdp_factory.training import gradients
from fsdp_factory.training.checkpoint import loading, saving
from fsdp_factory.training.checkpoint.background import background_saver
from fsdp_factory.training.checkpoint.record import Companions, Run
from fsdp_factory.training.data.loader import PaddingSamples, ShardedDataLoader
from fsdp_factory.training.data.packing import PackingCollator
from fsdp_factory.training.scaler import LossScaler
from fsdp_factory.training.step import Stepper

from .agreement import require_same_config, require_same_versions, require_same_weights
from .build import apply_passes
from .display.page import engine_page
from .instruments.profiler import Recording, check_request
from .ipython.freeing import track
from .ipython.hooks import make_room, watch_cells
from .root_module import admit_stock_trainer, prepare_for_outside
from .summary import slow_experts, summarize

_ATTRIBUTE = "_fsdp_factory_engine"


class ParallelEngine:
    """Shards a model in place. Construct it, and call its methods, on all ranks alike.

    With `init_device="cpu"` the model has its weights. With `"meta"` they are read from `weights_path`, or
    drawn from a seed if there is none.
    """

    model: PreTrainedModel
    """Or the `PeftModel` around it."""
    config: ParallelEngineConfig
    """The plan, with nothing left open."""
    mesh: DeviceMesh
    device: torch.device
    dp_rank: int
    """Ranks with different `dp_rank` pass different rows. Those that share one pass the same batch."""
    dp_size: int
    _recording: Recording | None = None

    @on_all_ranks("ParallelEngine")
    def __init__(
        self,
        config: ParallelEngineConfig,
        model: PreTrainedModel,
        init_device: InitDevice = "cpu",
        weights_path: str | os.PathLike[str] | None = None,
    ) -> None:
        device = join_ranks(getattr(config, "timeout", None))
        require_same_versions()
        make_room()
        with together(device):
            _check_model(model, init_device, weights_path)
            config = with_features(ParallelEngineConfig.model_validate(config))
            layout = resolve_layout(config, inner_model(model), dist.get_world_size(), device.type)
            if layout.compiled:
                check_compiler(device)
        self._build(layout, model, device, init_device, weights_path)

    def _build(
        self,
        layout: Layout,
        outer: Any,
        device: torch.device,
        init_device: InitDevice,
        weights_path: str | os.PathLike[str] | None,
    ) -> None:
        model, has_adapter = inner_model(outer), is_peft_model(outer)
        path = None if weights_path is None else Path(weights_path).expanduser()
        require_same_config(outer)
        require_same_weights(path, extra_files(model.config), device)

        def source() -> Weights:
            if path is not None or init_device == "meta":
                return NewWeights(model, path)
            return ExistingWeights(model, device)

        with together(device):
            weights = AdaptedWeights(model, source, device) if has_adapter else source()
            was_untied = layout.placements.keys() != dict(model.named_parameters()).keys()
            if was_untied:  # by a checkpoint that holds the weights apart
                layout = resolve_layout(layout.config, model, layout.sizes.world, device.type)
            unsharded = weightless_copy(model) if has_adapter else None
        trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        agreed = {"seed": origin_of(model).seed, "trainable parameters": trainable}
        require_agreement(layout.config.model_dump(mode="json") | agreed)
        drop_parameters(model)

        if device.type != "cpu" and layout.sizes.world > 1:
            background_saver()  # or a wrong network interface would show at the first save, hours into a run
        mesh = Mesh(layout.sizes, device, (unit.grid for unit in layout.units.values()))
        with together(device):
            outermost = Outermost(model)
            objective, self._usage, features, arithmetic = apply_passes(model, layout, mesh)
            seed_each_forward(model, mesh)
            share_batches(model, mesh)
            generate_in_step(model, mesh)
            sharded = FullySharded(model, layout, mesh)
            apply_fp8_all_gather(model, layout, mesh, arithmetic)
            apply_modalities(model, layout, mesh)
            hide_passes(model, layout)
            shards = Shards(model, layout, mesh)
            outermost.seal()
        with together(device):
            weights.fill(shards.destinations())

        self.model, self.config, self.mesh, self.device = outer, layout.config, mesh.dense, device
        self.dp_rank, self.dp_size = mesh.dp_rank, mesh.dp_size
        scaler = LossScaler() if layout.config.fsdp_plan.param_dtype == "fp16" else None
        self._shards, is_quantized = shards, arithmetic is not None
        self._stepper = Stepper(model, objective, sharded, shards, mesh, scaler, is_quantized)
        self._run = Run(outer, layout.config, weights.keymap, mesh, sharded, shards, scaler)
        choose = functools.partial(choose_export, outer, unsharded, weights.keymap, shards.full_tensor, None)
        outer.save_pretrained = model.save_pretrained = Saver(choose, device).save_pretrained
        prepare_for_outside(
            outer, outermost, sharded, functools.partial(admit_stock_trainer, self.config, mesh)
        )
        setattr(model, _ATTRIBUTE, self)
        outer.train()
        warn_of_untested_releases()
        for warning in (*layout.warnings, *slow_experts(model, layout, device)):
            log.warning(warning)
        warn_of_slow_dtype(device, layout.compute_dtype)
        self._layout, self._summary = layout, summarize(model, layout, mesh, shards, features, arithmetic)
        log.info(str(self._summary))
        track(self._run)
        watch_cells()
        dump_on_sigusr1()

    def __repr__(self) -> str:
        return f"ParallelEngine of {self._summary}"

    def _repr_html_(self) -> str:
        return engine_page(self._summary, self._layout, self._shards.parameters)

    @staticmethod
    def of(model: nn.Module) -> "ParallelEngine":
        if (engine := getattr(model, _ATTRIBUTE, None)) is None:
            raise PlanError(f"this {type(model).__name__} has no engine. Build it with ModelFactory.create.")
        return engine

    @on_all_ranks("forward_backward")
    def forward_backward(self, micro_batches: Iterable[Mapping[str, Any]]) -> Tensor:
        """Adds the gradient of one step's batches, and returns their loss over all ranks.

        All ranks pass equally many batches. No full logits are held, unless the summary says otherwise.
        """
        return self._stepper.forward_backward(micro_batches)

    @on_all_ranks("clip_grad_norm_")
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips to the norm of the whole gradient, and returns that norm, which is the same on all ranks.

        It is not finite if any rank's gradient is not, and inf after an fp16 overflow.
        """
        self._run.sharded.settle()
        if self._stepper.overflowed and not self._shards.gradients():
            return torch.tensor(torch.inf, device=self.device)
        return gradients.clip_(self._shards, max_norm, self.device)

    @on_all_ranks("full_tensor")
    def full_tensor(self, name: str, grad: bool = False) -> Tensor | None:
        """A copy of a parameter, or of its gradient (None if it has none), whole on every rank."""
        name = name.removeprefix(PREFIX) if is_peft_model(self.model) else name
        return self._shards.full_gradient(name) if grad else self._shards.full_tensor(name)

    @on_all_ranks("tokens_per_expert")
    def tokens_per_expert(self) -> dict[str, Tensor]:
        """By module of experts, the tokens that each expert got in training since the last call."""
        return self._usage.take()

    @on_all_ranks("save_checkpoint")
    def save_checkpoint(
        self,
        path: str | os.PathLike[str],
        optimizer: Any = None,
        scheduler: Any = None,
        dataloader: Any = None,
        extra: object = None,
        *,
        keep_last: int | None = None,
        asynchronous: bool = False,
    ) -> Future[None] | None:
        """Saves all that resuming needs, on this layout or another. A failure leaves earlier saves whole.

        `keep_last` then removes the oldest of the folders that are named alike but for a number. With
        `asynchronous`, it returns a future once the state is copied.
        """
        require_names("checkpoints")
        companions = Companions(optimizer, scheduler, dataloader)
        return saving.save(self._run, Path(path).expanduser(), companions, extra, keep_last, asynchronous)

    @on_all_ranks("load_checkpoint")
    def load_checkpoint(
        self,
        path: str | os.PathLike[str],
        optimizer: Any = None,
        scheduler: Any = None,
        dataloader: Any = None,
    ) -> Any:
        """Loads a checkpoint, or the newest whole one in a run's folder, and returns its `extra`."""
        require_names("checkpoints")
        checkpoint = loading.find(self._run, Path(path).expanduser(), with_optimizer=optimizer is not None)
        restore = loading.Restore(self._run, checkpoint, Companions(optimizer, scheduler, dataloader))
        if left_out := restore.left_out():
            log.warning(f"The checkpoint's {' and '.join(left_out)} stay unused. To resume, pass them too.")
        return restore.run()

    @on_all_ranks("profile")
    def profile(
        self, folder: str | os.PathLike[str], *, skip: int = 2, steps: int = 1, ranks: Collection[int] = (0,)
    ) -> None:
        """After the next `skip` optimizer steps, each of `ranks` writes a trace of `steps` more."""
        with together(self.device):
            check_request(path := Path(folder).expanduser(), skip, steps, ranks)
        if self._recording:
            self._recording.finish()
        if dist.get_rank() in ranks:
            self._recording = Recording(self._shards.parameters.values(), self.device, path, skip, steps)

    def dataloader(
        self,
        dataset: Any,
        batch_size: int,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        **loader_options: Any,
    ) -> ShardedDataLoader:
        """This data rank's batches. Further options, such as `num_workers`, go to torch's `DataLoader`."""
        if collate_fn is None and self.config.cp_plan.is_pack:
            collate_fn = PackingCollator(causal=self.model.can_generate())
        return ShardedDataLoader(
            dataset,
            batch_size,
            dp_rank=self.dp_rank,
            dp_size=self.dp_size,
            seed=origin_of(inner_model(self.model)).seed if seed is None else seed,
            shuffle=shuffle,
            drop_last=drop_last,
            collate_fn=collate_fn,
            padding=PaddingSamples.of(self.model),
            loader_options=loader_options,
        )


def engine_from_layout(
    layout: Layout,
    model: PreTrainedModel,
    device: torch.device,
    init_device: InitDevice,
    weights_path: str | None,
) -> ParallelEngine:
    """For the factory, which has resolved its plan already, before it fetched the weights."""
    engine = ParallelEngine.__new__(ParallelEngine)
    engine._build(layout, model, device, init_device, weights_path)  # noqa: SLF001
    return engine


class Internals(NamedTuple):
    run: Run
    stepper: Stepper
    layout: Layout


def internals_of(engine: ParallelEngine) -> Internals:
    """For the integrations, which drive a step's parts themselves, and for the meter."""
    return Internals(engine._run, engine._stepper, engine._layout)  # noqa: SLF001


def _check_model(outer: Any, init_device: str, weights_path: object) -> None:
    require_names("transformers")
    check_init_device(init_device)
    model = inner_model(outer)
    if not isinstance(model, PreTrainedModel):
        raise PlanError(f"the model must be a transformers PreTrainedModel, not a {type(model).__name__}.")
    if is_peft_model(outer):
        check_adapter_configs(outer.peft_config.values())
        if len(outer.peft_config) > 1:
            raise PlanError(f"the model has {len(outer.peft_config)} adapters. Merge or delete all but one.")
    elif find_wrappers(model):
        raise PlanError("the model has adapters but no PeftModel around it. Add them with get_peft_model.")
    parameters = list(model.parameters())
    if hasattr(model, _ATTRIBUTE) or any(isinstance(parameter, DTensor) for parameter in parameters):
        raise PlanError("the model is already sharded. Build a new one for a new plan.")
    if getattr(model, "is_quantized", False):
        raise PlanError("the model has quantized weights. Load it unquantized, or through ModelLoader.")
    is_on_meta = any(parameter.is_meta for parameter in parameters)
    if weights_path is None and is_on_meta and init_device == "cpu":
        raise PlanError(
            "init_device='cpu', but the model has parameters on meta. "
            "Use 'meta', with a weights_path unless it starts from scratch."
        )
    if weights_path is None and not is_on_meta and init_device == "meta":
        raise PlanError("init_device='meta' would draw new weights, but the model has its own. Use 'cpu'.")
