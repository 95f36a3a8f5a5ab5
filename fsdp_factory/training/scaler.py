"""The loss scale for fp16, whose small gradients would otherwise round to zero."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 1000


@dataclass
class LossScaler:
    """Halves on overflow and doubles after a calm stretch. torch's own is tied to `optimizer.step`."""

    # Below the customary 2**16, which spends a run's first steps on overflowing.
    scale: float = 2.0**12
    calm_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.calm_steps = 0 if overflowed else self.calm_steps + 1
        if overflowed:
            self.scale /= 2
        elif self.calm_steps == _GROWTH_INTERVAL:
            self.scale, self.calm_steps = self.scale * 2, 0
