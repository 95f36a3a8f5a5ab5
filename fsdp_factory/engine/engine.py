"""The handle that users hold."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.compat.names import require_names, warn_of_untested_releases
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.arguments import ModelArguments
from fsdp_factory.config.auto import AutoLayout
from fsdp_factory.config.plans import ParallelEngineConfig
from fsdp_factory.features.models import with_features
from fsdp_factory.models.adapters.files import PREFIX
from fsdp_factory.models.adapters.inject import (
    add_adapter,
    check_adapter_configs,
    settings_of,
    starts_from_weights,
)
from fsdp_factory.models.adapters.wrappers import find_wrappers, inner_model, is_peft_model
from fsdp_factory.models.hf_files.save import parse_dtype
from fsdp_factory.models.loader import InitDevice, check_init_device
from fsdp_factory.models.origin import origin_of
from fsdp_factory.runtime.device import warn_of_slow_dtype
from fsdp_factory.runtime.ranks import join_ranks, together
from fsdp_factory.runtime.tracebacks import dump_on_sigusr1
from fsdp_factory.runtime.watchdog import on_all_ranks
from fsdp_factory.training import gradients
from fsdp_factory.training.checkpoint import loading, saving
from fsdp_factory.training.checkpoint.record import Companions, Run
from fsdp_factory.training.data.loader import PaddingSamples, ShardedDataLoader
from fsdp_factory.training.data.packing import PackingCollator
from fsdp_factory.training.loss.scores import Scores
from fsdp_factory.training.optim.build import build_optimizer, refuse_blockwise_optimizers
from fsdp_factory.training.scoring import LossFunction, ScoreRequest
from .agreement import require_same_versions
from .build import Parts, WeightsPath, build, parts_of
from .display import engine_page
from .ipython.freeing import collect_if_worthwhile, track
from .ipython.hooks import make_room, watch_cells
from .profiler import StepProfiler, check_request
from .rebuild import frozen_copy, rebuild
from .root_module import ENGINE
from .summary import describe_chains, slow_experts


class ParallelEngine:
    """Shards a model in place. Construct it, and call its methods, on all ranks alike.

    Args:
        config: The plan. What it leaves open is read from the model.
        model: A transformers model, or the `PeftModel` around one.
        init_device: "cpu" if the model has its weights, and "meta" if it has none.
        weights_path: The folder to read them from, or a function that returns it once the plan is accepted.
            With none, a model on meta gets weights from the seed.

    Raises:
        PlanError: On all ranks, if the plan cannot be honoured. The model is then as it was.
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
    auto: AutoLayout | None = None
    """What `auto` chose, if it was asked for."""
    _profiler: StepProfiler | None = None
    _has_clipped = False

    @on_all_ranks("ParallelEngine")
    def __init__(
        self,
        config: ParallelEngineConfig,
        model: PreTrainedModel,
        init_device: InitDevice = "cpu",
        weights_path: WeightsPath | Callable[[], WeightsPath] = None,
    ) -> None:
        device = join_ranks(getattr(config, "timeout", None))
        require_same_versions()
        make_room()
        with together(device):
            _check_model(model, init_device, weights_path)
            config = with_features(ParallelEngineConfig.model_validate(config))
        fetch = weights_path if callable(weights_path) else lambda: weights_path
        has_weights = init_device == "cpu" and weights_path is None
        _attach(self, build(config, model, device, None if has_weights else fetch))
        layout = self._parts.layout

        warn_of_untested_releases()
        for warning in (*layout.warnings, *slow_experts(inner_model(model), layout, device)):
            log.warning(warning)
        warn_of_slow_dtype(device, layout.compute_dtype)
        log.info(str(self._parts.summary))
        refuse_blockwise_optimizers()
        watch_cells()
        dump_on_sigusr1()

    @property
    def _parts(self) -> Parts:
        """They are made anew when an adapter is added."""
        return parts_of(self.model)

    @property
    def _run(self) -> Run:
        return self._parts.run

    def __repr__(self) -> str:
        return f"ParallelEngine of {self._parts.summary}"

    def _repr_html_(self) -> str:
        return engine_page(self._parts.summary, self._parts.layout, self._run.shards.parameters)

    @staticmethod
    def of(model: nn.Module) -> "ParallelEngine":
        """The engine of a model that `create` has returned."""
        return getattr(parts_of(model).run.model, ENGINE)

    def forward_chains(self) -> str:
        """What a call of each module runs, outermost first: its hooks, and the wrappers of its forward."""
        return describe_chains(inner_model(self.model))

    @on_all_ranks("forward_backward")
    def forward_backward(
        self,
        micro_batches: Iterable[Mapping[str, Any]],
        loss_fn: LossFunction | None = None,
        temperature: float = 1.0,
        entropy: bool = False,
        *,
        teacher: nn.Module | None = None,
    ) -> Tensor:
        """Adds the gradient of one step's batches, and returns their loss over all ranks.

        All ranks pass equally many batches. No full logits are held, unless the summary says otherwise.

        `loss_fn(scores, batch)` takes the place of the cross-entropy. It gets `Scores` with gradients, and
        returns that micro-batch's share: the loss is the sum of all shares on all data ranks, plus the
        model's auxiliary loss. Keys that the model does not take reach `loss_fn` alone.
        """
        if self.auto and not isinstance(micro_batches, Mapping):
            micro_batches = map(self.auto.noting_size, micro_batches)
        if loss_fn is None:
            if temperature != 1 or entropy or teacher is not None:
                raise PlanError("temperature, entropy and teacher say which scores a loss_fn gets. Give one.")
            return self._parts.stepper.forward_backward(micro_batches, None)
        scoring = ScoreRequest(temperature, entropy, self._stepper_of(teacher), loss_fn=loss_fn)
        return self._parts.stepper.forward_backward(micro_batches, scoring)

    @on_all_ranks("token_logprobs")
    def token_logprobs(
        self,
        batch: Mapping[str, Any],
        temperature: float = 1.0,
        entropy: bool = False,
        *,
        teacher: nn.Module | None = None,
        routed_experts: bool = False,
    ) -> Scores:
        """The log-probability of each label, without gradients and without full logits.

        The scores also get what is asked for: the entropy, the KL divergences to a `teacher`, and the experts
        that each token was sent to, which a later batch can force as its "routed_experts".
        """
        scoring = ScoreRequest(temperature, entropy, self._stepper_of(teacher), routed_experts)
        return self._parts.stepper.token_logprobs(batch, scoring)

    def _stepper_of(self, teacher: nn.Module | None) -> Any:
        if teacher is None:
            return None
        sizes = [parts_of(own).layout.sizes for own in (self.model, teacher) if hasattr(own, ENGINE)]
        if len(sizes) < 2 or len({(own.dp, own.pp) for own in sizes}) > 1:
            raise PlanError(
                f"the teacher must be a sharded model with {self.dp_size} data rank(s), as this one has. Use "
                "engine.frozen_copy(), or create it with freeze_modules=['*'], the same pp_size and the same "
                "tp_size x cp_size."
            )
        return parts_of(teacher).stepper

    def optimizer(
        self, name: str, *, decay: Callable[[str], bool] | None = None, **options: Any
    ) -> torch.optim.Optimizer:
        """For the parameters that train: "adamw", "adamw_8bit", "adafactor" or "muon".

        Its update is that of one process. `decay` says, by a parameter's name, whether it takes weight decay;
        by default all but norms and biases do. `options` are the optimizer's own, such as `lr`.
        """
        return build_optimizer(self._run, name, decay, options)

    @on_all_ranks("clip_grad_norm_")
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips to the norm of the full gradient, and returns that norm, which is the same on all ranks.

        It is not finite if any rank's gradient is not, and inf after an fp16 overflow.
        """
        self._run.sharded.require_awake()
        if not self._has_clipped:  # once, or each step would wait for the slowest host
            self._parts.calls.require_same({"max_norm": float(max_norm)})
            self._has_clipped = True
        self._run.sharded.settle()
        if self._parts.stepper.overflowed and not self._run.shards.gradients():
            return torch.tensor(torch.inf, device=self.device)
        return gradients.clip_(self._run.shards, max_norm, self._run.mesh)

    @on_all_ranks("gathered")
    def gathered(self) -> AbstractContextManager[None]:
        """Within the `with` block, each weight is gathered once, and again only if a weight changes."""
        self._run.sharded.require_awake()
        return self._run.sharded.gathered()

    @on_all_ranks("full_tensor")
    def full_tensor(self, name: str, grad: bool = False) -> Tensor | None:
        """A copy of a parameter, or of its gradient (None if it has none), whole on every rank."""
        self._require_same(name=name, grad=grad)
        name = name.removeprefix(PREFIX) if is_peft_model(self.model) else name
        return self._run.shards.full_gradient(name) if grad else self._run.shards.full_tensor(name)

    @on_all_ranks("set_full_tensor")
    def set_full_tensor(self, name: str, tensor: Tensor) -> None:
        """Writes a parameter or buffer from its full value. If the ranks' values differ, rank 0's count."""
        self._require_same(name=name)
        name = name.removeprefix(PREFIX) if is_peft_model(self.model) else name
        self._run.shards.set_full_tensor(name, tensor)

    @on_all_ranks("named_full_tensors")
    def named_full_tensors(
        self, dtype: torch.dtype | str | None = None, merge: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the keys and tensors that `save_pretrained` would write, one at a time, on every rank.

        With adapters these are the active one's, or with `merge` those of a plain model that includes it.
        Each is a copy on the device. All ranks must go through all of them.
        """
        self._require_same(dtype=str(dtype), merge=merge)
        return self._parts.saver.named_tensors(dtype, merge)

    def _require_same(self, **arguments: object) -> None:
        self._parts.calls.require_same(arguments | {"asleep": self._run.sharded.is_asleep})
        self._run.sharded.require_awake()

    @on_all_ranks("sleep")
    def sleep(self, optimizer: Any = None) -> None:
        """Moves the weights, the gradients and the optimizer's state to the host, until `wake`."""
        self._parts.sleep.begin(optimizer)

    @on_all_ranks("wake")
    def wake(self) -> None:
        """Moves back what `sleep` has moved."""
        self._parts.sleep.end()

    @on_all_ranks("frozen_copy")
    def frozen_copy(self, dtype: torch.dtype | str | None = None) -> PreTrainedModel:
        """A sharded copy of the model as it is now, frozen and in eval mode, with an engine of its own.

        It computes as the model does. Its weights are stored in `dtype`, or else as the model stores them:
        what trains is in fp32, so that an average that is kept in the copy moves.
        """
        self._require_same(dtype=str(dtype))
        return _attach(object.__new__(type(self)), frozen_copy(self._parts, parse_dtype(dtype)))

    @on_all_ranks("add_adapter")
    def add_adapter(self, name: str, peft_config: Any) -> PreTrainedModel:
        """Adds an adapter, from a PEFT config, its dict or a saved one's folder. Returns the `PeftModel`.

        The first one freezes the model and is active. A further one waits for `model.set_adapter(name)`.
        """
        self._require_same(name=name)
        with together(self.device):
            given = ModelArguments(model_name_or_path="adapted", peft_config=peft_config).peft_config or {}
            needs_weights = starts_from_weights(settings_of(given))
        self._require_same(starts_from_weights=needs_weights)
        return _attach(
            self, rebuild(self._parts, lambda outer: add_adapter(outer, name, given), needs_weights)
        )

    @on_all_ranks("delete_adapter")
    def delete_adapter(self, name: str) -> None:
        """Deletes one of several adapters."""
        self._require_same(name=name)
        names = list(self.model.peft_config) if is_peft_model(self.model) else []
        if name not in names or len(names) == 1:
            raise PlanError(f"{name!r} cannot be deleted: the model has the adapters {names}, and keeps one.")
        _attach(self, rebuild(self._parts, lambda outer: type(outer).delete_adapter(outer, name) or outer))

    @on_all_ranks("tokens_per_expert")
    def tokens_per_expert(self) -> dict[str, Tensor]:
        """By module of experts, the tokens that each expert got in training since the last call."""
        return self._parts.usage.take()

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
        trainable_only: bool = False,
    ) -> Future[None] | None:
        """Saves all that resuming needs, on this layout or another. A failure leaves earlier saves whole.

        `keep_last` then removes the oldest of the folders that are named alike but for a number. With
        `asynchronous`, it returns a future once the state is copied. `trainable_only` leaves out the frozen
        weights that the model's source still has. The optimizer and the scheduler may be lists.
        """
        require_names("checkpoints")
        companions = Companions(optimizer, scheduler, dataloader)
        return saving.save(
            self._run, Path(path).expanduser(), companions, extra, keep_last, asynchronous, trainable_only
        )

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
        if self._profiler:
            self._profiler.finish()
        if dist.get_rank() in ranks:
            self._profiler = StepProfiler(
                self._run.shards.parameters.values(), self.device, path, skip, steps
            )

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
        """This data rank's batches. A stream keeps its own order, whatever `shuffle` says.

        Further options, such as `num_workers`, go to torch's `DataLoader`.
        """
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


def _attach(engine: ParallelEngine, parts: Parts) -> PreTrainedModel:
    run, mesh = parts.run, parts.run.mesh
    is_rebuilt = "model" in vars(engine)
    engine.model, engine.config, engine.mesh, engine.device = run.model, run.plan, mesh.dense, mesh.device
    engine.dp_rank, engine.dp_size = mesh.dp_rank, mesh.dp_size
    setattr(inner_model(run.model), ENGINE, engine)
    track(run)
    if is_rebuilt:
        collect_if_worthwhile()  # weights that are now stored otherwise
    return run.model


def store_in_fp32(model: nn.Module) -> None:
    """Its frozen weights too."""
    parts = parts_of(model)
    if {torch.bfloat16, torch.float16}.intersection(parts.layout.stored_dtypes.values()):
        _attach(ParallelEngine.of(model), rebuild(parts, lambda outer: outer, in_fp32=True))


def _check_model(outer: Any, init_device: str, weights_path: object) -> None:
    require_names("transformers")
    check_init_device(init_device)
    model = inner_model(outer)
    if not isinstance(model, PreTrainedModel):
        raise PlanError(f"the model must be a transformers PreTrainedModel, not a {type(model).__name__}.")
    if is_peft_model(outer):
        check_adapter_configs(outer.peft_config)
    elif find_wrappers(model):
        raise PlanError("the model has adapters but no PeftModel around it. Add them with get_peft_model.")
    parameters = list(model.parameters())
    if hasattr(model, ENGINE) or any(isinstance(parameter, DTensor) for parameter in parameters):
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
