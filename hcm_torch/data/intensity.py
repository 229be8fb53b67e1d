"""Conversion of samples of any numeric type to 8 bits."""

import numpy as np

OUTLIER_FRACTION = 0.005  # Excluded at each end of the robust range: hot pixels, a hot column, a burned-in scale bar.
MAX_SAMPLE_COUNT = 1 << 16  # Pixels from which the range is estimated.
WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)  # Sensors store 8 to 16 bits in 16-bit files without declaring how many.
FLOAT_OVERSHOOT = 0.1  # Resampling leaves floats this far outside their nominal range, relative to white.
MIN_RANGE_FRACTION = 0.25  # Data that span less of their nominal range are stretched.
FLOAT_NO_DATA = 1e30  # GIS tools mark missing pixels with the extremes of float32.


def scale_to_uint8(samples: np.ndarray, white_is_zero: bool = False) -> np.ndarray:
    """Map `samples` [h, w, channel] linearly to uint8, with one scale for all channels. NaN becomes black."""
    if samples.dtype.kind not in "buif":
        raise ValueError(f"expected real numbers, got dtype {samples.dtype}")
    if samples.dtype == np.uint8:
        return 255 - samples if white_is_zero else samples
    black, white = estimate_display_range(samples)
    if white_is_zero:
        black, white = white, black
    with np.errstate(over="ignore"):
        scaled = np.subtract(samples, black, dtype=np.result_type(samples.dtype, np.float32))
        scaled *= 255 / (white - black)
    np.fmax(scaled, 0, out=scaled)  # Unlike clip, fmax replaces NaN.
    np.minimum(scaled, 255, out=scaled)
    return scaled.round(out=scaled).astype(np.uint8)


def estimate_display_range(samples: np.ndarray) -> tuple[float, float]:
    """Return the values of `samples` [h, w, channel] to display as black and as white.

    The robust range lies between the quantiles `OUTLIER_FRACTION` and 1 - `OUTLIER_FRACTION`. The nominal range is 0
    to the lowest white level that contains it: 1 for floats and booleans, or one of `WHITE_LEVELS`. The nominal range
    is returned if the data span `MIN_RANGE_FRACTION` of it, or were converted from 8 bits. Other data, such as thermal
    images with a large offset, signed values or floats in physical units, get the robust range.
    """
    values = _sample_valid_values(samples)
    low = float(np.quantile(values, OUTLIER_FRACTION, method="higher"))
    high = float(np.quantile(values, 1 - OUTLIER_FRACTION, method="lower"))
    if high <= low:  # A constant background: all content lies in the excluded tails.
        low = float(values.min())
        high = float(values.max())

    white_levels = (1, *WHITE_LEVELS) if samples.dtype.kind in "bf" else WHITE_LEVELS
    overshoot = FLOAT_OVERSHOOT if samples.dtype.kind == "f" else 0
    white = next((level for level in white_levels if high <= (1 + overshoot) * level), high)
    if high == low:
        return 0, white
    if low < -overshoot * high or white > white_levels[-1]:
        return low, high
    if high - low >= MIN_RANGE_FRACTION * white:
        return 0, white
    levels = values[(values >= low) & (values <= high)] * (255 / white)
    is_from_8_bits = np.abs(levels - levels.round()).max() < 0.01 and np.ptp(levels) > 0.5
    return (0, white) if is_from_8_bits else (low, high)


def _sample_valid_values(samples: np.ndarray) -> np.ndarray:
    """Return the finite values, as float64 [n], of a regular grid of about `MAX_SAMPLE_COUNT` pixels at most."""
    step = int(np.ceil(np.sqrt(samples.shape[0] * samples.shape[1] / MAX_SAMPLE_COUNT)))
    values = samples[::step, ::step].astype(np.float64).ravel()
    values = values[np.abs(values) < FLOAT_NO_DATA]
    if not values.size:
        raise ValueError("all pixel values are NaN or infinite")
    return values
