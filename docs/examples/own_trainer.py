"""Trains and tests an arm under a plain Lightning Trainer."""

import lightning
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger

import experiments

model, data = experiments.build("smoke", {"scheme": "adaln"})
stopping = EarlyStopping("validation/psnr", mode="max")
trainer = lightning.Trainer(max_epochs=2, logger=CSVLogger("logs"), callbacks=[stopping])
trainer.fit(model, data)
print(trainer.test(model, data))  # [{"test/psnr": ..., "test/ssim": ..., ...}]
model.export("model")
