"""Encode pickled tensors from stdin with Triton's client, to stdout. It runs in MLServer's virtual environment."""

import pickle
import sys

import numpy as np
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import triton_to_np_dtype

requests = []
for datatype, values, output in pickle.load(sys.stdin.buffer):
    tensor = np.array(values, triton_to_np_dtype(datatype))
    inputs = [InferInput("x", list(tensor.shape), datatype).set_data_from_numpy(tensor)]
    requests.append(InferenceServerClient.generate_request_body(inputs, output and [InferRequestedOutput(output)]))
pickle.dump(requests, sys.stdout.buffer)
