"""The `fusion` dialect: tensor programs over symbolic sizes."""

from xdsl.ir import Dialect

from fuser.dialects.common import attributes
from fuser.dialects.common.tensor import TensorType
from fuser.dialects.fusion import distributed, library, ops, program

Fusion = Dialect(
    "fusion",
    [
        *ops.ELEMENTWISE_OPS.values(),
        ops.ConstantOp,
        ops.SizeOp,
        ops.IotaOp,
        ops.CastOp,
        ops.WhereOp,
        ops.CopyOp,
        ops.BoundaryOp,
        ops.BroadcastOp,
        ops.ReshapeOp,
        ops.PermuteOp,
        ops.SliceOp,
        ops.PadOp,
        ops.CatOp,
        ops.GatherOp,
        ops.SumOp,
        ops.ProdOp,
        ops.MaxOp,
        ops.MinOp,
        ops.WelfordOp,
        library.LibraryOp,
        library.UpdateOp,
        distributed.ReshardOp,
        distributed.AllReduceOp,
        distributed.ReduceScatterOp,
        distributed.AllGatherOp,
        distributed.AllToAllOp,
        program.FuncOp,
        program.ReturnOp,
        program.CallOp,
        program.AliasOp,
        program.AllocOp,
        program.MeshOp,
        program.HintOp,
        program.LetOp,
        program.GuardOp,
        program.CheckOp,
    ],
    [
        TensorType,
        program.TensorsAttr,
        attributes.NameAttr,
        attributes.NamesAttr,
        attributes.CountAttr,
        attributes.CountsAttr,
        attributes.ExprAttr,
        attributes.ExprsAttr,
        attributes.BindingsAttr,
        attributes.ConditionAttr,
        attributes.MaskAttr,
        attributes.NumberAttr,
    ],
)
