"""Binary layouts: onnxruntime's, from onnxruntime_c_api.h, and the library's own."""

from enum import IntEnum, auto

API_VERSION = 18  # the first with both ParallelFor and a kernel's own allocator
INVALID_ARGUMENT = 2  # OrtErrorCode
ARENA_ALLOCATOR, DEFAULT_MEMORY = 1, 0  # OrtAllocatorType, OrtMemType


class Api(IntEnum):
    """Indices in the OrtApi function table, which is append-only."""

    CreateStatus = 0
    CreateSessionOptions = 10
    CreateCustomOpDomain = 26
    CustomOpDomain_Add = 27
    AddCustomOpDomain = 28
    GetTensorMutableData = 51
    CastTypeInfoToTensorInfo = 55
    GetTensorElementType = 60
    GetDimensionsCount = 61
    GetDimensions = 62
    GetTensorTypeAndShape = 65
    CreateCpuMemoryInfo = 69
    AllocatorAlloc = 75
    AllocatorFree = 76
    KernelInfoGetAttribute_float = 85
    KernelInfoGetAttribute_int64 = 86
    KernelContext_GetInputCount = 88
    KernelContext_GetInput = 90
    KernelContext_GetOutput = 91
    ReleaseStatus = 93
    ReleaseMemoryInfo = 94
    ReleaseTypeInfo = 98
    ReleaseTensorTypeAndShapeInfo = 99
    ReleaseSessionOptions = 100
    ReleaseCustomOpDomain = 101
    ReleaseAllocator = 132
    KernelInfoGetAttributeArray_int64 = 163
    KernelInfo_GetOutputCount = 231
    KernelInfo_GetOutputName = 233
    KernelInfo_GetInputTypeInfo = 234
    KernelContext_GetAllocator = 253
    KernelContext_ParallelFor = 274


class CustomOp(IntEnum):
    """Field offsets in struct OrtCustomOp, in 64-bit words. Fields that are not listed stay null."""

    version = 0
    GetName = 2
    GetExecutionProviderType = 3
    GetInputType = 4
    GetInputTypeCount = 5
    GetOutputType = 6
    GetOutputTypeCount = 7
    KernelDestroy = 9
    GetInputCharacteristic = 10
    GetOutputCharacteristic = 11
    GetInputMemoryType = 12
    CreateKernelV2 = 17
    KernelComputeV2 = 18


CUSTOM_OP_WORD_COUNT = 26


class Op(IntEnum):
    """Word offsets of the fields that follow each of our OrtCustomOps. A plural name holds the address of an array."""

    NAME = CUSTOM_OP_WORD_COUNT
    INPUT_COUNT = auto()
    INPUT_NAMES = auto()
    INPUT_TYPES = auto()  # as declared to onnxruntime: 0 stands for any
    INPUT_TYPE_MASKS = auto()  # a bit for each type that is allowed
    OPTIONAL_INPUTS = auto()
    GENERIC_INPUTS = auto()  # whether each input has the node's element type
    OUTPUT_COUNT = auto()
    OUTPUT_TYPES = auto()
    ATTRIBUTE_COUNT = auto()
    ATTRIBUTE_NAMES = auto()
    ATTRIBUTE_KINDS = auto()
    ATTRIBUTE_DEFAULTS = auto()  # the address of each default value, or null
    FIXED_ELEMENT_TYPE = auto()  # the element type if there is only one; else 0
    AXIS_ATTRIBUTE = auto()  # the index of the attribute that selects the axis kernel, or -1
    KERNELS = auto()  # by element type, the kernel index that FIND_KERNEL takes
    AXIS_KERNELS = auto()
    FIND_KERNEL = auto()  # a function from a kernel's index to its address


OP_WORD_COUNT = max(Op) + 1
ATTRIBUTE_KINDS = ("int", "ints", "float")

# A kernel's state, in 64-bit words. From ATTRIBUTES on, each attribute has a position and a length (-1 if absent).
ENTRY, API, MEMORY_INFO, REQUESTED_OUTPUTS, SIGNED, INFINITY, HAS_VBMI2, ATTRIBUTES = range(8)
