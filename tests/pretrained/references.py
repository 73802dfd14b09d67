"""Forward passes in NumPy, for one unpadded text, straight from a checkpoint's tensors."""

import json

import numpy as np
from safetensors.numpy import load_file
from scipy.special import erf, softmax


def _norm(w, name, x, epsilon):
    centred = x - x.mean(-1, keepdims=True)
    scaled = centred / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return scaled * w[f"{name}.weight"] + w[f"{name}.bias"]


def _attend(q, k, v, heads, causal):
    mixed = []
    for qh, kh, vh in zip(*(np.split(a, heads, axis=1) for a in (q, k, v)), strict=True):
        scores = qh @ kh.T / np.sqrt(qh.shape[1])
        if causal:
            scores[np.triu_indices(len(scores), 1)] = -np.inf
        mixed.append(softmax(scores, axis=1) @ vh)
    return np.hstack(mixed)


def _read(folder):
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    return config, {name: w.astype(np.float64) for name, w in tensors.items()}


def gpt2_logits(folder, ids):
    config, w = _read(folder)

    def dense(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    h = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
    for at in (f"h.{i}" for i in range(config["n_layer"])):
        q, k, v = np.split(dense(f"{at}.attn.c_attn", _norm(w, f"{at}.ln_1", h, 1e-5)), 3, axis=1)
        h = h + dense(f"{at}.attn.c_proj", _attend(q, k, v, config["n_head"], True))
        x = dense(f"{at}.mlp.c_fc", _norm(w, f"{at}.ln_2", h, 1e-5))
        x = 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        h = h + dense(f"{at}.mlp.c_proj", x)
    return _norm(w, "ln_f", h, 1e-5) @ w.get("lm_head.weight", w["wte.weight"]).T


def bert_states(folder, ids):
    config, w = _read(folder)
    kind, epsilon = config["model_type"], config.get("layer_norm_eps", 1e-12)

    def dense(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    positions = np.arange(len(ids)) + 2 * (kind == "roberta")
    h = w["embeddings.word_embeddings.weight"][ids]
    h = h + w["embeddings.position_embeddings.weight"][positions]
    if kind == "distilbert":
        stack, depth, heads = "transformer", config["n_layers"], config["n_heads"]
        names = [f"attention.{name}_lin" for name in ("q", "k", "v", "out")]
        names += ["sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"]
    else:
        stack, depth, heads = "encoder", config["num_hidden_layers"], config["num_attention_heads"]
        names = [f"attention.self.{name}" for name in ("query", "key", "value")]
        names += ["attention.output.dense", "attention.output.LayerNorm"]
        names += ["intermediate.dense", "output.dense", "output.LayerNorm"]
        h = h + w["embeddings.token_type_embeddings.weight"][0]
    h = _norm(w, "embeddings.LayerNorm", h, epsilon)
    for i in range(depth):
        q, k, v, out, first, up, down, second = (f"{stack}.layer.{i}.{name}" for name in names)
        mixed = _attend(dense(q, h), dense(k, h), dense(v, h), heads, False)
        h = _norm(w, first, h + dense(out, mixed), epsilon)
        x = dense(up, h)
        h = _norm(w, second, h + dense(down, 0.5 * x * (1 + erf(x / np.sqrt(2)))), epsilon)
    return h


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)
