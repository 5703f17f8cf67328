"""The augmentations of the strong recipe. They use NumPy, so that loader threads do not compete for torch's pool."""

import math

import numpy as np

COLOUR_JITTER = 0.4  # factors range from exp(-0.4) to exp(0.4)
CONVOLUTION_PROBABILITY = 0.3
INVERSION_PROBABILITY = 0.1
ZOOM_PROBABILITY = 0.25
MAX_ZOOM = math.sqrt(2)


def draw_zoom(rng: np.random.Generator) -> float:
    return MAX_ZOOM ** rng.uniform(-1, 1) if rng.random() < ZOOM_PROBABILITY else 1.0


def restyle_pixels(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Vary what differs between cameras, stains and microscopes in uint8 pixels [3, H, W], but not their shapes."""
    image = jitter_colours(pixels.astype(np.float32) / 255, rng)
    if rng.random() < CONVOLUTION_PROBABILITY:
        image = blend_random_convolution(image, rng)
    if rng.random() < INVERSION_PROBABILITY:  # objects are dark in one kind of image, and light in another
        image = 1 - image
    return (255 * image + 0.5).astype(np.uint8)


def mix_channels(matrix: np.ndarray, image: np.ndarray) -> np.ndarray:
    return np.einsum("oi,ihw->ohw", matrix.astype(np.float32), image)


def jitter_colours(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random saturation, contrast and brightness and, a quarter as strong, white balance."""
    saturation, contrast, brightness = np.exp(rng.uniform(-COLOUR_JITTER, COLOUR_JITTER, 3))
    gains = brightness * np.exp(rng.uniform(-COLOUR_JITTER, COLOUR_JITTER, (3, 1)) / 4)
    matrix = (saturation * np.eye(3) + (1 - saturation) / 3) * contrast * gains
    shift = (image.mean() * (1 - contrast) * gains).astype(np.float32)
    return (mix_channels(matrix, image) + shift[..., None]).clip(0, 1)


def blend_random_convolution(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Blend with the response to a random kernel (Xu et al., ICLR 2021), at a random mean and contrast."""
    side = int(rng.choice([1, 3, 5]))
    kernel = rng.normal(size=(3, 3, side, side))
    _, height, width = image.shape
    padded = np.pad(image, [(0, 0), (side // 2,) * 2, (side // 2,) * 2], mode="edge")
    response = np.zeros_like(image)
    for y, x in np.ndindex(side, side):
        response += mix_channels(kernel[:, :, y, x], padded[:, y : y + height, x : x + width])
    response = (response - response.mean((1, 2), keepdims=True)) / (response.std((1, 2), keepdims=True) + 1e-4)
    response = response * rng.uniform(0.08, 0.25) + rng.uniform(0.25, 0.75, (3, 1, 1)).astype(np.float32)
    return (image + rng.uniform(0.3, 1) * (response - image)).clip(0, 1)
