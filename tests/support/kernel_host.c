// A stand-in for ONNX Runtime that runs one op of the kernels once, so that an emulator can.
//
// The argument is the op's name. Standard input has the tensors, and standard output gets the
// results. Each is its rank, four sizes and its count of bytes, as int64, and then those bytes.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    int64_t rank, size[4], bytes;
    void *data;
} Value;

static Value inputs[16], outputs[2];
static size_t input_count;
static void **chosen;  // the op, as the pointers that ONNX Runtime would read
static const char *name;
enum { NAME_OF = 2, COMPUTE = 18, HEADER = 6 * sizeof(int64_t) };

static void *succeed(void) { return NULL; }
static void *status(int code, const char *message) { return (void *)message; }
static void *add_op(void *domain, void **op) {
    if (!strcmp(((const char *(*)(void *))op[NAME_OF])(op), name)) chosen = op;
    return NULL;
}
static void *data_of(Value *value, void **data) { return *data = value->data, NULL; }
static void *shape_of(Value *value, Value **shape) { return *shape = value, NULL; }
static void *sizes_of(Value *value, int64_t *sizes, size_t most) {
    return memcpy(sizes, value->size, 8 * value->rank), NULL;
}
static void *count_inputs(void *call, size_t *count) { return *count = input_count, NULL; }
static void *input(void *call, size_t index, Value **value) {
    return *value = inputs[index].rank < 0 ? NULL : inputs + index, NULL;
}
static void *output(void *call, size_t index, const int64_t *sizes, size_t rank, Value **value) {
    Value made = {.rank = rank, .bytes = sizeof(float)};
    for (size_t axis = 0; axis < rank; axis++) made.bytes *= made.size[axis] = sizes[axis];
    made.data = malloc(made.bytes);
    outputs[index] = made;
    return *value = outputs + index, NULL;
}
static void *each_task(void *call, void (*work)(void *, size_t), size_t tasks, size_t batches,
                       void *job) {
    for (size_t task = 0; task < tasks; task++) work(job, task);
    return NULL;
}

static void *const table[] = {
    [0] = status,   [26] = succeed,      [27] = add_op, [28] = succeed, [51] = data_of,
    [62] = sizes_of, [65] = shape_of,    [88] = count_inputs, [90] = input, [91] = output,
    [99] = succeed, [274] = each_task,
};
static void *const *table_of(uint32_t version) { return table; }
void *RegisterCustomOps(void *options, void *const *(*const *tables)(uint32_t));

int main(int count, char **arguments) {
    name = arguments[1];
    RegisterCustomOps(NULL, (void *const *(*const[])(uint32_t)){table_of});
    for (Value *value = inputs; fread(value, HEADER, 1, stdin); value++, input_count++) {
        value->data = malloc(value->bytes);
        if (fread(value->data, 1, value->bytes, stdin) < value->bytes) return 2;
    }
    const char *failure = ((void *(*)(void *, void *))chosen[COMPUTE])(NULL, NULL);
    if (failure) return fputs(failure, stderr), 1;
    for (Value *value = outputs; value < outputs + 2 && value->rank; value++) {
        fwrite(value, HEADER, 1, stdout);
        fwrite(value->data, 1, value->bytes, stdout);
    }
}
