"""What a model reads when that is not text."""

from transformers import PreTrainedModel

_USUAL_SIDE, _SAMPLES = 64, 4000


def signal_shape(model: PreTrainedModel) -> tuple[int, ...] | None:
    """Of one row of its main input, an image or a sound. None for text and for what is unknown."""
    config, name = model.config, model.main_input_name
    if name == "pixel_values":
        size = getattr(config, "image_size", _USUAL_SIDE)
        return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return config.num_mel_bins, 2 * config.max_source_positions
    return (_SAMPLES,) if name == "input_values" else None
