"""The names of the convergence terms. Importing this loads no back end."""

DESCRIPTIONS = {
    "step_energy": "‖e ⊙ g‖², the squared step without momentum (Theorem 3.1, C1)",
    "oscillation": "‖e − e_prev‖₁, the change in effective stepsize (Theorem 3.1, C2)",
    "oscillation_sq": "‖e − e_prev‖², the squared change (Theorem 3.1, C3)",
    "oscillation_l2": "‖e − e_prev‖₂, the change as Theorem 4.1 measures it",
    "oscillation_weighted": (
        "Σ |e − e_prev|·g², the change where gradients are: use it on real networks"
    ),
    "stepsize_min": "min e, the smallest effective stepsize (Corollary 3.1's γ)",
    "grad_norm_sq": "‖g‖², the squared norm of the gradient",
}

# The order of the stored sums, and so part of the file formats.
KEYS = ("steps", *DESCRIPTIONS)

Terms = dict[str, float]


def bound(terms: Terms) -> float:
    """Return Corollary 3.1's s1/s2, up to constants."""
    s1 = terms["step_energy"] + terms["oscillation"] + terms["oscillation_sq"]
    return s1 / terms["stepsize_min"] if terms["stepsize_min"] else float("nan")
