"""Texts that several tests share."""

import pandas as pd

TEXTS = pd.DataFrame(
    {
        "text": ["The old bridge is mauve today.", "It rained purple."],
        "keyword": ["mauve", "purple"],
    }
)
