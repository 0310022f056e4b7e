"""Real photographs and real prose, from packages that ship them."""

import re

import numpy as np

_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def crops(count: int, seed: int) -> list[np.ndarray]:
    """Of scikit-image's and scikit-learn's colour photographs, as ImageNet models take them."""
    from PIL import Image
    from skimage import data
    from sklearn.datasets import load_sample_images

    photographs = [data.astronaut(), data.coffee(), data.chelsea(), data.rocket()]
    photographs += [data.stereo_motorcycle()[0], *load_sample_images().images]
    rng, found = np.random.default_rng(seed), []
    for number in range(count):
        photograph = photographs[number % len(photographs)]
        side = int(min(photograph.shape[:2]) * rng.uniform(0.5, 1))
        top, left = (rng.integers(size - side + 1) for size in photograph.shape[:2])
        crop = photograph[top : top + side, left : left + side][:, :: rng.choice([1, -1])]
        pixels = np.asarray(Image.fromarray(crop).resize((224, 224), Image.BICUBIC)) / 255
        found.append(((pixels - _MEAN) / _DEVIATION).transpose(2, 0, 1)[None].astype("f4", "C"))
    return found


def texts(model: str, tokens: int, count: int, seed: int, by_sentence: bool = False) -> list[dict]:
    """Passages of Python's language reference, padded or cut to one length."""
    from pydoc_data.topics import topics

    import transformers

    pieces = [" ".join(x.split()) for text in topics.values() for x in text.split("\n\n")]
    pieces = [x for x in pieces if x[:1].isupper() and x.endswith(".")]
    if by_sentence:
        pieces = [x for piece in pieces for x in re.split(r"(?<=\.) (?=[A-Z])", piece)]
    pieces = sorted({x for x in pieces if len(x) > (30 if by_sentence else 250)})
    # Even and odd seeds never share a passage.
    chosen = np.random.default_rng(seed).permutation(pieces[seed % 2 :: 2])[:count].tolist()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": "max_length", "truncation": True, "max_length": tokens}
    encoded = (tokenizer(text, return_tensors="np", **options) for text in chosen)
    return [{name: x[name] for name in ("input_ids", "attention_mask")} for x in encoded]
