from tests.support.framework import DEVICE, theano

IS_SIMULATED = DEVICE == "cuda" and theano.gpuarray.get_context(None).devname == "Simulated card"
collect_ignore = [] if IS_SIMULATED else ["test_cuda.py", "test_in_place.py", "test_simulated_card.py", "test_steps.py"]
