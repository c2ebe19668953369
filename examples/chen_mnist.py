"""Chen et al., Figure 1: four methods on MNIST, and their convergence terms."""

import json
import time
from pathlib import Path

import figures
import keras
import mnist
import numpy as np

from keras_adamtype import AdaGrad, Adam, AMSGrad, ConvergenceMonitor

METHODS = {
    "amsgrad": (AMSGrad, "iid"),
    "incremental-amsgrad": (AMSGrad, "cyclic"),
    "adam": (Adam, "iid"),
    "adagrad": (AdaGrad, "iid"),
}
# The network, and the settings of each run by the end of its name. β1 = 0.9, β2 = 0.99
# and ε = 1e-8 are the classes' defaults. AdaGrad takes no settings.
PRESETS = {
    "paper": (mnist.build_model, {"": {"bias_correction": False}}),
    "tf1": (
        mnist.build_mlp,
        {
            "": {"learning_rate": 0.01},
            "-beta2-0.999": {"learning_rate": 0.01, "beta_2": 0.999},
        },
    ),
}


def runs_of(preset: str) -> dict[str, tuple[str, dict]]:
    """Return the method and the settings of each run, by its name."""
    return {
        method + ending: (method, settings)
        for method, (rule, _) in METHODS.items()
        for ending, settings in (
            {"": {}} if rule is AdaGrad else PRESETS[preset][1]
        ).items()
    }


def train(name: str, data, args) -> dict:
    method, settings = runs_of(args.preset)[name]
    rule, order = METHODS[method]
    optimizer = rule(**settings)
    if args.learning_rate is not None:
        optimizer.learning_rate = args.learning_rate
    keras.utils.set_random_seed(args.seed)
    batches = mnist.batches(data[0], order, args.seed)
    run = f"{name}-{args.preset}-{time.strftime('%Y%m%d-%H%M%S')}"
    terms = []
    keep_terms = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: terms.append(optimizer.terms())
    )
    history = PRESETS[args.preset][0](optimizer).fit(
        batches,
        epochs=max(1, args.updates // len(batches)),
        validation_data=data[1],
        validation_batch_size=500,
        callbacks=[ConvergenceMonitor(args.log_dir / run), keep_terms],
        verbose=2,
    )
    return {**history.history, "terms": terms}


def draw(results: dict[str, dict], path: Path) -> None:
    figure, axes = figures.grid(2, 3)
    for method, result in results.items():
        sums = {key: [t[key] for t in result["terms"]] for key in result["terms"][0]}
        stepsize = np.diff(sums["stepsize_min"], prepend=0)
        curves = {
            "training loss": result["loss"],
            "test error": 1 - np.array(result["val_accuracy"]),
            "summed stepsize": sums["stepsize_min"],
        }
        for key in ("step_energy", "oscillation", "oscillation_weighted"):
            curves[f"{key} / stepsize"] = np.diff(sums[key], prepend=0) / stepsize
        for ax, (title, values) in zip(axes.flat, curves.items(), strict=True):
            ax.semilogy(sums["steps"], values, label=method)
            ax.set(title=title, xlabel="update")
        print(f"{method:32} test accuracy {result['val_accuracy'][-1]:.2%}")
    axes[0, 1].legend(fontsize="small")
    figures.save(figure, path)


def main() -> None:
    parser = figures.parser(__doc__)
    parser.add_argument(
        "--methods",
        nargs="*",
        choices=METHODS,
        default=list(METHODS),
        help="which to train; the figure also shows those trained into --out before",
    )
    parser.add_argument("--preset", choices=PRESETS, default="paper")
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--updates", type=int, default=24_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir", type=Path, default=Path("tb_logs"))
    mnist.add_data_options(parser)
    args = parser.parse_args()
    data = mnist.load(args)
    args.out.mkdir(parents=True, exist_ok=True)
    runs = runs_of(args.preset)
    files = {name: args.out / f"mnist-{args.preset}-{name}.json" for name in runs}
    for name, (method, _) in runs.items():
        if method in args.methods:
            files[name].write_text(json.dumps(train(name, data, args)))
    results = {k: json.loads(f.read_text()) for k, f in files.items() if f.exists()}
    draw(results, args.out / f"mnist-{args.preset}.png")


if __name__ == "__main__":
    main()
