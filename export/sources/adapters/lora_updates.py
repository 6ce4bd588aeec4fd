"""The arithmetic of LoRA and its variants: what each adds to a layer's weight.

- A LoRA or LoCon adds `up @ down`.
- A LoHa adds the elementwise product of two such products.
- A LoKr adds the Kronecker product of two matrices, each of which may be such a product.
- A DoRA is any of these, after which the weight is rescaled.

A convolution's product may have a small core between its two factors, which is Tucker's decomposition.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# One layer's tensors, by their role in it.
Roles = dict[str, Tensor]
# For each kind, the roles that a layer can't do without. Each entry may be met by any one of its sets.
_NEEDED = {
    "LoRA": [[{"up", "down"}]],
    "LoHa": [[{"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"}]],
    "LoKr": [[{"lokr_w1"}, {"lokr_w1_a", "lokr_w1_b"}], [{"lokr_w2"}, {"lokr_w2_a", "lokr_w2_b"}]],
}
_DIFFERENCES = {"weight_difference", "bias_difference"}


class LayerUpdate(NamedTuple):
    """What a LoRA does to one layer."""

    layer: str
    tensors: Roles
    # The factor on its product.
    scale: float
    # If the LoRA is for a layer that diffusers splits up or reorders: those of its outputs that this layer has.
    rows: list[int] | None = None

    def to_weight(self, weight: Tensor) -> Tensor:
        """Returns what the LoRA adds to the layer's weight, in fp32."""
        tensors, weight = {role: tensor.float() for role, tensor in self.tensors.items()}, weight.float()
        added = weight.new_zeros(weight.shape)
        if kind_of(tensors):
            added += self.scale * self.own_rows(_product(tensors)).reshape(weight.shape)
        if "weight_difference" in tensors:
            added += self.own_rows(tensors["weight_difference"]).reshape(weight.shape)
        if "magnitude" in tensors:
            magnitude = tensors["magnitude"]
            if not magnitude_axis(magnitude):
                magnitude = self.own_rows(magnitude)
            return _with_magnitude(weight + added, magnitude) - weight
        return added

    def to_bias(self) -> Tensor | None:
        """Returns what the LoRA adds to the layer's bias, if anything."""
        if "up_bias" in self.tensors:
            return self.scale * self.own_rows(self.tensors["up_bias"]).float()
        if "bias_difference" in self.tensors:
            return self.own_rows(self.tensors["bias_difference"]).float()
        return None

    def own_rows(self, by_output: Tensor) -> Tensor:
        return by_output if self.rows is None else by_output[self.rows]


def kind_of(roles: Roles) -> str | None:
    """Returns `LoRA`, `LoHa` or `LoKr`, or None for a layer that has only whole differences."""
    if any(role.startswith("hada_") for role in roles):
        return "LoHa"
    if any(role.startswith("lokr_") for role in roles):
        return "LoKr"
    if roles.keys() <= _DIFFERENCES:
        return None
    return "LoRA"


def is_complete(roles: Roles) -> bool:
    needed = _NEEDED.get(kind_of(roles) or "", [])
    return all(any(choice <= roles.keys() for choice in choices) for choices in needed)


def rank_of(roles: Roles) -> int | None:
    """Returns the rank that the layer's alpha is divided by. A LoKr of two whole matrices has none."""
    for role in ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b"):
        if role in roles:
            return len(roles[role])
    return None


def down_factor(roles: Roles) -> Tensor:
    """Returns a LoRA's `down`, with any core multiplied into it."""
    if "core" in roles:
        return torch.einsum("ijhw,jc->ichw", roles["core"].float(), roles["down"].flatten(1).float())
    return roles["down"]


def fits(roles: Roles, weight_shape: tuple[int, ...], bias_size: int) -> bool:
    """Tells whether the tensors have the right shapes for a layer. `bias_size` is 0 if it has no bias."""
    weight = torch.Size(weight_shape)
    sizes = {"alpha": 1, "weight_difference": weight.numel(), "up_bias": bias_size, "bias_difference": bias_size}
    try:
        if "magnitude" in roles:
            sizes["magnitude"] = weight[magnitude_axis(roles["magnitude"])]
        if kind_of(roles):
            # Tensors on the `meta` device have only a shape, so this computes nothing.
            product = _product({role: tensor.to("meta", torch.float32) for role, tensor in roles.items()})
            if (len(product), product.numel()) != (weight[0], weight.numel()) or rank_of(roles) == 0:
                return False
    except (RuntimeError, IndexError):
        return False
    return all(roles[role].numel() == size for role, size in sizes.items() if role in roles)


def _product(tensors: Roles) -> Tensor:
    """Returns the unscaled change to a weight. Its first axis is the layer's outputs."""
    kind = kind_of(tensors)
    if kind == "LoHa":
        return _lycoris_matrix(tensors, "hada", 1).flatten(1) * _lycoris_matrix(tensors, "hada", 2).flatten(1)
    if kind == "LoKr":
        first, second = _lycoris_matrix(tensors, "lokr", 1), _lycoris_matrix(tensors, "lokr", 2)
        return torch.kron(first.contiguous(), second.flatten(1).contiguous())
    return tensors["up"].flatten(1).mm(down_factor(tensors).flatten(1))


def _lycoris_matrix(tensors: Roles, prefix: str, number: int) -> Tensor:
    """Returns the first or second matrix of a LoHa or LoKr. It is stored whole, as two factors, or with a core too."""
    name, core = f"{prefix}_w{number}", f"{prefix}_t{number}"
    if name in tensors:
        return tensors[name]
    if core in tensors:
        return torch.einsum("ijhw,io,jc->ochw", tensors[core], tensors[f"{name}_a"], tensors[f"{name}_b"])
    return tensors[f"{name}_a"].mm(tensors[f"{name}_b"].flatten(1))


def _with_magnitude(weight: Tensor, magnitude: Tensor) -> Tensor:
    """Rescales a weight as DoRA does: each output's or input's weights keep their direction, at a learnt length."""
    others = [axis for axis in range(weight.ndim) if axis != magnitude_axis(magnitude)]
    lengths = weight.square().sum(others, keepdim=True).sqrt()
    return weight * magnitude.reshape(lengths.shape) / lengths.clamp(min=1e-12)


def magnitude_axis(magnitude: Tensor) -> int:
    """Returns 0 if there is a magnitude for each output, and 1 if there is one for each input."""
    return int(magnitude.ndim > 1 and magnitude.shape[1] > 1)
