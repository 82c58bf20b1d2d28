"""The names of what fuser does not support. They import, and raise when they are used."""

from enum import Enum

from fuser.frontend.graph.unsupported import RefusedNamespace, refused_class

IdMappingMode = Enum("IdMappingMode", "exact almost_exact broadcast permissive loop")
CommunicatorBackend = Enum("CommunicatorBackend", "nccl ucc cuda")

MatmulParams = refused_class("MatmulParams", "matrix products are calls into torch")

idm = RefusedNamespace("idm", "a kernel has one iteration space; see fd.fusion.print_math()")
nvf_cutlass = RefusedNamespace("nvf_cutlass", "use torch's scaled matrix products")
benchmark_utils = RefusedNamespace("benchmark_utils", "time calls with fuser.PythonProfiler")
