"""The names of what fuser does not support. They import, and raise when they are used."""

from enum import Enum
from types import SimpleNamespace

from fuser.frontend.unsupported import (
    MANUAL_SCHEDULING,
    MULTI_DEVICE,
    SCHEDULE,
    RefusedNamespace,
    refused_class,
    refused_function,
)

ParallelType = Enum(
    "ParallelType",
    "grid_x grid_y grid_z block_x block_y block_z mesh_x mesh_y mesh_z "
    "serial unroll unswitch vectorize mma tma stream",
)
MemoryType = Enum("MemoryType", "local shared global tensor symmetric")
LoadStoreOpType = Enum("LoadStoreOpType", "set load_matrix cp_async tma")
CacheOp = Enum("CacheOp", "unspecified all_levels streaming global")
SchedulerType = Enum(
    "SchedulerType",
    "none no_op pointwise reduction inner_persistent outer_persistent inner_outer_persistent "
    "transpose resize matmul expr_eval",
)
IdMappingMode = Enum("IdMappingMode", "exact almost_exact broadcast permissive loop")
CommunicatorBackend = Enum("CommunicatorBackend", "nccl ucc cuda")

CompileParams = refused_class("CompileParams", MANUAL_SCHEDULING)
HeuristicParams = refused_class("HeuristicParams", MANUAL_SCHEDULING)
LaunchParams = refused_class("LaunchParams", MANUAL_SCHEDULING)
MatmulParams = refused_class("MatmulParams", "matrix products are calls into torch")
PointwiseParams = refused_class("PointwiseParams", MANUAL_SCHEDULING)
ReductionParams = refused_class("ReductionParams", MANUAL_SCHEDULING)
KernelExecutor = refused_class("KernelExecutor", MANUAL_SCHEDULING)
IterDomain = refused_class("IterDomain", MANUAL_SCHEDULING)
TensorDomain = refused_class("TensorDomain", MANUAL_SCHEDULING)
Merge = refused_class("Merge", MANUAL_SCHEDULING)
Split = refused_class("Split", MANUAL_SCHEDULING)

Communicator = refused_class("Communicator", MULTI_DEVICE, "instance")
DeviceMesh = refused_class("DeviceMesh", MULTI_DEVICE)
Sharding = refused_class("Sharding", MULTI_DEVICE)
execute_with_dtensors = refused_function("execute_with_dtensors", MULTI_DEVICE)

schedule = SCHEDULE
idm = RefusedNamespace("idm", MANUAL_SCHEDULING)
nvf_cutlass = RefusedNamespace("nvf_cutlass", "use torch's scaled matrix products")
benchmark_utils = RefusedNamespace("benchmark_utils", "time calls with fuser.PythonProfiler")
multidevice = SimpleNamespace(
    Communicator=Communicator,
    DeviceMesh=DeviceMesh,
    MultiDeviceExecutor=refused_class("MultiDeviceExecutor", MULTI_DEVICE),
    MultiDeviceExecutorParams=refused_class("MultiDeviceExecutorParams", MULTI_DEVICE),
    Sharding=Sharding,
    shard_tensor=refused_function("shard_tensor", MULTI_DEVICE),
)
