"""Mixtures of test images, and plain SciPy references for their densities."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from imgindex.features import color, pyramid
from imgindex.features.appearance import compute_appearance
from imgindex.features.mixture import Mixture, fit_mixture
from imgindex.imaging.decode import decode_image


def compute_lab_image(image):
    return color.convert_to_lab(pyramid.downsample_image(decode_image(image).pixels, 32))


def fit_image_mixture(image):
    return fit_mixture(compute_lab_image(image))


def compute_image_appearance(image):
    lab = compute_lab_image(image)
    return compute_appearance(decode_image(image), lab, fit_mixture(lab))


def stack_mixtures(mixtures):
    return np.array([mixture.packed for mixture in mixtures])


def make_mixture(weights, means, covariances):
    packed = np.zeros((21, 8), np.float32)
    for column, (weight, mean, covariance) in enumerate(zip(weights, means, covariances, strict=True)):
        packed[:, column] = [weight, *mean, *covariance[np.triu_indices(5)]]
    return Mixture(packed)


def get_components(mixture):
    arrays = (mixture.weights, mixture.means, mixture.covariances)
    return list(zip(*(array.astype(np.float64) for array in arrays), strict=True))


def compute_log_density(mixture, samples):
    log_densities = [
        np.log(weight) + multivariate_normal(*parameters).logpdf(samples)
        for weight, *parameters in get_components(mixture)
    ]
    return logsumexp(log_densities, axis=0)


def sample_mixture(mixture, sample_count, rng):
    counts = rng.multinomial(
        sample_count, mixture.weights / mixture.weights.sum(dtype=np.float64) * (1 - 1e-6)
    )
    component_parameters = (parameters for _, *parameters in get_components(mixture))
    return np.vstack(
        [
            rng.multivariate_normal(*parameters, n)
            for parameters, n in zip(component_parameters, counts, strict=True)
        ]
    )
