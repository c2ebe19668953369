"""Send the monitor's figures and findings to Weights & Biases, offline."""

import mnist
import mnist_data
import wandb
from wandb.integration.keras import WandbMetricsLogger

from keras_adamtype import AMSGrad, ConvergenceMonitor

if __name__ == "__main__":
    with wandb.init(project="mnist", mode="offline", dir="tb_logs") as run:
        monitor = ConvergenceMonitor("tb_logs/wandb_run", add_to_logs=True)
        model = mnist.build_model(AMSGrad())
        train, _ = mnist_data.read()
        model.fit(*train, epochs=2, callbacks=[WandbMetricsLogger(), monitor])
        run.summary["diagnosis"] = str(monitor.diagnosis)
        print(sorted(run.summary.keys()))
