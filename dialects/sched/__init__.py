"""The `sched` dialect: kernels as iteration spaces, and the decisions that map them to a GPU."""

from xdsl.ir import Dialect

from fuser.dialects.sched import body, device, kernel, mma, params, schedule, tensor_cores

Sched = Dialect(
    "sched",
    [
        device.DeviceSpecOp,
        params.ParamsOp,
        kernel.KernelOp,
        kernel.LaunchOp,
        body.LoadOp,
        body.StoreOp,
        body.IndexOp,
        body.HoldsOp,
        body.SubscriptOp,
        body.ContractOp,
        body.ReduceOp,
        body.ScanOp,
        body.SortOp,
        schedule.SpaceOp,
        schedule.SplitOp,
        schedule.PeelOp,
        schedule.MergeOp,
        schedule.BoundOp,
        schedule.LoopsOp,
        schedule.KeepOp,
        schedule.SharedCopyOp,
        schedule.ExchangeOp,
        schedule.BufferOp,
        schedule.PrefetchOp,
        schedule.UnswitchOp,
        schedule.LockstepOp,
        schedule.DependentLaunchOp,
        schedule.EarlyFetchOp,
        schedule.OccupancyOp,
        schedule.PreloadOp,
        schedule.SkipOp,
        mma.MmaOp,
        tensor_cores.TensorizeOp,
        tensor_cores.PlaceOp,
        tensor_cores.PersistOp,
    ],
    [schedule.LoopsAttr, params.SettingsAttr],
)
