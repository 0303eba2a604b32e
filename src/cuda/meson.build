config.set10('FGI_WITH_CUDA', false)
