// Registering the ops with ONNX Runtime. Its C interface is a table of functions that only ever
// grows, so each is called by its index there.
#include "host.h"

enum { INTERFACE_VERSION = 17 };  // the first version that lets an op use its threads
enum {
    CREATE_STATUS = 0,
    CREATE_DOMAIN = 26,
    ADD_TO_DOMAIN = 27,
    ADD_DOMAIN = 28,
    TENSOR_DATA = 51,
    DIMENSIONS = 62,
    TYPE_AND_SHAPE = 65,
    INPUT_COUNT = 88,
    CALL_INPUT = 90,
    CALL_OUTPUT = 91,
    RELEASE_TYPE_AND_SHAPE = 99,
    PARALLEL_FOR = 274,
};
// The types of tensors, as ONNX numbers them.
enum { FLOAT = 1, UINT8 = 2, INT8 = 3, INT64 = 7, BOOL = 9, FP16 = 10, BF16 = 16 };

static void *const *table;
// The function at an index of the table, cast to one with these parameter types.
#define HOST(index, ...) ((Status(*)(__VA_ARGS__))table[index])

// Reading a tensor that the graph has typed cannot fail, so those statuses are passed over.
Tensor input_of(Call call, size_t index) {
    Tensor tensor = {0};
    void *value = NULL, *shape;
    size_t count;
    HOST(INPUT_COUNT, Call, size_t *)(call, &count);
    if (index < count) HOST(CALL_INPUT, Call, size_t, void **)(call, index, &value);
    if (!value) return tensor;
    HOST(TENSOR_DATA, void *, void **)(value, &tensor.data);
    HOST(TYPE_AND_SHAPE, void *, void **)(value, &shape);
    HOST(DIMENSIONS, void *, int64_t *, size_t)(shape, tensor.size, 4);
    ((void (*)(void *))table[RELEASE_TYPE_AND_SHAPE])(shape);
    return tensor;
}

static Status make_output(Call call, size_t index, const int64_t *shape, size_t rank,
                          float **data) {
    void *value;
    Status failure = HOST(CALL_OUTPUT, Call, size_t, const int64_t *, size_t, void **)(
        call, index, shape, rank, &value);
    return failure ? failure : HOST(TENSOR_DATA, void *, float **)(value, data);
}

Status output_of(Call call, const int64_t *shape, size_t rank, float **data) {
    return make_output(call, 0, shape, rank, data);
}

Status second_output_of(Call call, const int64_t *shape, size_t rank, float **data) {
    return make_output(call, 1, shape, rank, data);
}

Status in_parallel(Call call, Work work, size_t tasks, void *job) {
    return HOST(PARALLEL_FOR, Call, Work, size_t, size_t, void *)(call, work, tasks, 0, job);
}

Status failure_of(const char *message) {
    return HOST(CREATE_STATUS, int, const char *)(1, message);
}

Status out_of_memory(void) { return failure_of("Out of memory"); }

typedef struct Op Op;
struct Op {
    // What ONNX Runtime reads, in its order.
    uint32_t version;
    void *old_create;
    const char *(*name_of)(const Op *);
    const char *(*provider_of)(const Op *);
    int (*input_type)(const Op *, size_t);
    size_t (*input_count)(const Op *);
    int (*output_type)(const Op *, size_t);
    size_t (*output_count)(const Op *);
    void *old_compute;
    void (*destroy)(void *);
    int (*input_is_optional)(const Op *, size_t), (*output_is_optional)(const Op *, size_t);
    int (*input_memory)(const Op *, size_t);
    void *for_variadic_ops[4];
    Status (*create)(const Op *, const void *, const void *, void **);
    Status (*compute)(void *, Call);
    void *optional[7];

    // What only we read.
    const char *name;
    size_t outputs, required_inputs;
    int types[12];  // of the inputs, and then zeros
};

static const char *name_of(const Op *op) { return op->name; }
static const char *provider_of(const Op *op) { return "CPUExecutionProvider"; }
static int input_type(const Op *op, size_t index) { return op->types[index]; }
static size_t input_count(const Op *op) {
    size_t count = 0;
    while (op->types[count]) count++;
    return count;
}
static int is_optional(const Op *op, size_t index) { return index >= op->required_inputs; }
static int output_type(const Op *op, size_t index) { return FLOAT; }
static size_t output_count(const Op *op) { return op->outputs; }
// 0 means that an output is required, and that an input lies in the default memory.
static int by_default(const Op *op, size_t index) { return 0; }
static void destroy(void *kernel) {}
static Status create(const Op *op, const void *api, const void *info, void **kernel) {
    *kernel = (void *)op;  // a kernel has no state
    return NULL;
}

#define OP_WITH_OUTPUTS(op_name, function, outputs, required_inputs, ...)                        \
    {INTERFACE_VERSION, NULL, name_of, provider_of, input_type, input_count, output_type,        \
     output_count, NULL, destroy, is_optional, by_default, by_default, {0}, create, function,    \
     {0}, op_name, outputs, required_inputs, {__VA_ARGS__}}
#define OP(op_name, function, ...) OP_WITH_OUTPUTS(op_name, function, 1, __VA_ARGS__)

#define PACKING INT64, INT64, INT64, INT64, INT64
#define BF12 FLOAT, INT64, INT64, FLOAT  // what the codes stand for, and the outliers
#define FUSED FLOAT, FLOAT, FLOAT  // a norm's weight and its epsilon, and an addend

static const Op ops[] = {
    OP("MatMulBf16", matmul_bf16, 3, FLOAT, BF16, FLOAT, FUSED),
    OP("MatMulBf12", matmul_bf12, 7, FLOAT, UINT8, FLOAT, BF12, FUSED),
    OP("MatMulFp16", matmul_fp16, 3, FLOAT, FP16, FLOAT, FUSED),
    OP("MatMulInt8", matmul_int8, 3, FLOAT, INT8, FLOAT, FUSED),
    OP("MatMulInt4", matmul_int4, 4, FLOAT, UINT8, FLOAT, FLOAT, FUSED),
    OP("MatMulInt4Fp16", matmul_int4_fp16, 4, FLOAT, UINT8, FLOAT, FP16, FUSED),
    OP("LookUpBf16", look_up_bf16, 3, BF16, FLOAT, INT64),
    OP("LookUpBf12", look_up_bf12, 7, UINT8, FLOAT, INT64, BF12),
    OP("LookUpFp16", look_up_fp16, 3, FP16, FLOAT, INT64),
    OP_WITH_OUTPUTS("RotateAndStore", rotate_and_store, 2, 4, FLOAT, FLOAT, FLOAT, FLOAT, INT64,
                    FLOAT, FLOAT, FLOAT),
    OP("ExpertsBf16", experts_bf16, 5, FLOAT, FLOAT, BF16, BF16, INT64),
    OP("ExpertsFp16", experts_fp16, 5, FLOAT, FLOAT, FP16, FP16, INT64),
    OP("ExpertProductFp32", expert_product_fp32, 3, FLOAT, INT64, FLOAT),
    OP("ExpertProductBf16", expert_product_bf16, 3, FLOAT, INT64, BF16),
    OP("ExpertProductFp16", expert_product_fp16, 3, FLOAT, INT64, FP16),
    OP("ExpertProductInt8", expert_product_int8, 4, FLOAT, INT64, UINT8, FLOAT),
    OP("ExpertProductInt4", expert_product_int4, 4, FLOAT, INT64, UINT8, FLOAT),
    OP("AttendPackedLinear", attend_packed_linear, 9, FLOAT, FLOAT, BOOL, INT64, PACKING),
    OP("AttendPackedPaged", attend_packed_paged, 10, FLOAT, FLOAT, BOOL, INT64, PACKING, INT64),
    OP("AttendPackedInt8", attend_packed_int8, 11, FLOAT, INT8, BOOL, INT64, PACKING, INT64, INT8),
    OP("AttendLinear", attend_linear, 3, FLOAT, FLOAT, BOOL),
    OP("AttendPaged", attend_paged, 4, FLOAT, FLOAT, BOOL, INT64),
};

// ONNX Runtime calls this for each session. A domain must outlive them all, so it is made once.
__attribute__((visibility("default"))) Status RegisterCustomOps(
    void *options, void *const *(*const *tables)(uint32_t)) {
    static void *domain;
    Status failure = NULL;
    if (!domain) {
        table = tables[0](INTERFACE_VERSION);
        failure = HOST(CREATE_DOMAIN, const char *, void **)("redraft.cpu", &domain);
        for (size_t i = 0; !failure && i < sizeof ops / sizeof *ops; i++)
            failure = HOST(ADD_TO_DOMAIN, void *, const Op *)(domain, &ops[i]);
    }
    return failure ? failure : HOST(ADD_DOMAIN, void *, void *)(options, domain);
}
