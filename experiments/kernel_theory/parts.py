"""The study's parts, quickest first."""

from experiments.kernel_theory import depth, images, leak, random_features, regimes, shortcut

PARTS = {
    "leak": leak.PART,
    "shortcut": shortcut.PART,
    "depth": depth.PART,
    "random_features": random_features.PART,
    "regimes": regimes.PART,
    **{model: images.part(model) for model in images.NAMES},
}
