from ocl.config.recipes import defaults


def get_config():
    config = defaults()
    config.data.update(source="images", image_size=16)
    config.model.update(width=16, depth=2, heads=2, patch_size=4)
    config.train.update(batch_size=12, steps=8, base_learning_rate=0.1, warmup_fraction=0.25)
    config.log.every_steps = 1
    config.monitor.every_steps = 0
    return config
