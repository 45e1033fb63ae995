"""Bugs to plant in the sample plugin, each with the case that must find it and the words that must name it."""

from typing import NamedTuple


class Bug(NamedTuple):
    case: str
    words: str
    changes: tuple[str, ...]
    """As `Builder.build` takes them."""


def bug(case, words, *changes):
    return Bug(case, words, changes)


LOOP = "i < count; i++) {\n    float a"
STORE = "result[i] = results[work->op];"
QUEUE = "OrtStatus* status = queue_program(state, context, scratch);"
LAUNCH = "device_compute(stream, program->code[i].op, a, b, result);"
NEGATE = "device_compute(stream, OP_NEG, &input, &input, &output);"
TRANSLATED = "TRY(names_of(nodes[i], true, names, &count));"
RELEASING = "ep_api->ReleaseKernelRegistry(((Ep*)self)->registry);"
RESTORED = "*program = programs[number];"
RESULTS = "{a + b, a - b, a * b, a < 0 ? 0 : a, -a}"
FLOAT_ONLY = "*fusable = element == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;"


def looping(bound):
    return "device.c", LOOP, f"i < ({bound}); i++) {{\n    float a"


def storing(code):
    return "device.c", STORE, code


def computing(old, new):
    return "device.c", RESULTS, RESULTS.replace(old, new)


def before_each_run(code):
    return "program.c", QUEUE, code + QUEUE


def translating(code):
    return "program.c", TRANSLATED, code + TRANSLATED


def scratching(allocation):
    return "program.c", "device_alloc(element_count(result) * sizeof(float))", allocation


SIZES, VALUES = "Sub_14_float32_all_sizes", "Sub_14_float32_all_values"

OF_RESULTS = {
    "tail": bug(SIZES, "never written", *looping("count > 512 ? count & ~(size_t)15 : count")),
    "block_edge": bug(SIZES, "1 of ", *storing(f"{STORE} if (i == 4095) result[i] = a;")),
    "short_counter": bug(SIZES, "never written", *looping("(uint16_t)count")),
    "overrun": bug(SIZES, "past the end of its output", *looping("count > 200 ? (count + 7) / 8 * 8 : count")),
    "underrun": bug(SIZES, "before the start of its output", *storing(f"{STORE} if (count > 999) result[-1] = 0;")),
    "accumulates": bug(SIZES, "accumulates into the output", *storing("result[i] += results[work->op];")),
    "writes_input": bug(
        SIZES, "modifies its input 0", *storing(f"{STORE} if (i == 300) ((float*)reach(work->a.data))[0] = 0;")
    ),
    "writes_weight": bug(
        "Sub_14_float32_initializers",
        "which is an initializer",
        *storing(f"{STORE} if (!work->b.rank && i == count - 1) *(float*)reach(work->b.data) += 1;"),
    ),
    "broadcast": bug(
        "Sub_14_float32_all_broadcasts",
        "look at broadcasting",
        *("device.c", "index /= full;", "if (size > 1 || back == 1) index /= full;"),
    ),
    "high_rank": bug(
        "Sub_14_float32_all_ranks",
        "elements are wrong",
        *("device.c", "back <= operand->rank; back++", "back <= operand->rank && back <= 6; back++"),
    ),
    "scalar": bug("Sub_14_float32_all_ranks", "never written", *looping("work->result.rank ? count : 0")),
    "empty": bug(
        "Sub_14_float32_all_empty",
        "An input is empty",
        *("program.c", "left == 1 ? right : left", "left > right ? left : right"),
    ),
    "narrow": bug(
        VALUES,
        "Narrow arithmetic",
        *storing(f"{STORE} uint32_t* bits = (uint32_t*)&result[i]; *bits = (*bits + 0x80) & ~0xFFu;"),
    ),
    "infinity": bug(VALUES, "NaN or infinite", *storing(f"{STORE} if (a > 3.41e38) result[i] = 0;")),
    "relu_hides_nan": bug(
        "Relu_14_float32_ieee_nan", "NaN into a number", *computing("a < 0 ? 0 : a", "a > 0 ? a : 0")
    ),
    "negative_zero": bug("Neg_13_float32_ieee_zeros", "sign of a zero", *computing("-a", "0 - a")),
    "subnormals": bug(
        "Sub_14_float32_ieee_subnormals",
        "flushes subnormal",
        *storing(f"{STORE} if (result[i] && result[i] < 1.17e-38f && result[i] > -1.17e-38f) result[i] = 0;"),
    ),
    "one_type": bug(
        "Sub_14_int32_plain",
        "not of float",
        *("ep.c", FLOAT_ONLY, FLOAT_ONLY.replace(";", " || element == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;")),
    ),
    "attribute_dropped": bug(
        "Sub_6_float32_from_axis",
        "without the attribute axis",
        *("ep.c", "version < (fusable_op(type) == OP_RELU ? 6 : 7)", "version < 6"),
    ),
    "any_domain": bug("Sub_14_float32_domain", "only because it is named", "ep.c", "*domain || ", ""),
    "fusion_swaps": bug(
        "graph_float32_Sub_Sub",
        "operands of Sub swapped",
        *translating(
            "if (program->code[i].b >= program->input_count) { uint32_t a = program->code[i].a;"
            "program->code[i].a = program->code[i].b; program->code[i].b = a; }"
        ),
    ),
    "fusion_in_place": bug(
        "graph_float32_Sub_Relu",
        "an intermediate value is also an output",
        "program.c",
        LAUNCH,
        f"{LAUNCH} if (program->code[i].op == OP_RELU && program->code[i].a >= program->input_count)"
        "device_compute(stream, OP_RELU, a, a, a);",
    ),
    "same_value_twice": bug(
        "graph_float32_Sub_Sub",
        "a value is read twice",
        *translating("if (i && count == 2 && program->code[i].a == program->code[i].b) program->code[i].b = 0;"),
    ),
    "short_names": bug(
        "graph_float32_tangled_0",
        "long names",
        *("program.c", "!strcmp(registers[*out], name)", "!strncmp(registers[*out], name, 63)"),
    ),
    "scratch_overrun": bug(
        "graph_float32_Sub_Sub",
        "damaged heap",
        *("program.c", "element_count(result) * sizeof(float)", "element_count(result) * sizeof(float) - 2"),
    ),
    "stale_shape": bug(
        "Sub_14_float32_changing_shapes",
        "stale shape",
        "program.c",
        "TRY(broadcast(a, b, result));",
        "TRY(broadcast(a, b, result)); uint32_t* kept = (uint32_t*)&program->outputs[MAX_NODES - 1];"
        "if (result->rank == 1 && program->length == 1) { if (*kept && *kept < result->shape[0])"
        "result->shape[0] = *kept; *kept = result->shape[0]; }",
    ),
    "kept_pointer": bug(
        "Neg_13_float32_changing_shapes",
        "stale pointer",
        *("kernels.c", "calloc(1, sizeof(OrtKernelImpl))", "calloc(1, sizeof(OrtKernelImpl) + sizeof(Tensor))"),
        "kernels.c",
        NEGATE,
        "Tensor* kept = (Tensor*)(self + 1); if (element_count(kept) != element_count(&input) || !kept->data)"
        f"*kept = input; input.data = kept->data; {NEGATE}",
    ),
    "remainder": bug(SIZES, "never written", *looping("count % 16 == 13 ? count - 1 : count")),
    "last_bit": bug(
        "Sub_14_float32_ieee_rounding",
        "departs from IEEE 754",
        *storing(f"{STORE} *(uint32_t*)&result[i] &= ~1u;"),
    ),
    "large_scratch": bug(
        "graph_float32_all_sizes",
        "out of memory",
        *scratching("element_count(result) > 100000 ? NULL : device_alloc(element_count(result) * sizeof(float))"),
    ),
    "empty_scratch": bug(
        "graph_float32_all_sizes",
        "An input is empty",
        *scratching("element_count(result) ? device_alloc(element_count(result) * sizeof(float)) : NULL"),
    ),
    "scratch_never_grows": bug(
        "graph_float32_changing_shapes",
        "stale shape",
        "program.c",
        LAUNCH,
        "uint32_t* most = (uint32_t*)&program->outputs[MAX_NODES - 1]; Tensor part = *result;"
        "if (scratch[i] && part.rank == 1) { if (!*most) *most = part.shape[0];"
        "if (part.shape[0] > *most) part.shape[0] = *most; } result = &part;" + LAUNCH,
    ),
    "long_partition": bug(
        "graph_float32_long",
        "elements are wrong",
        *translating("if (i >= 24) program->code[i].op = OP_MUL;"),
    ),
    "wide_partition": bug(
        "graph_float32_wide", "elements are wrong", *translating("if (program->code[i].a > 60) program->code[i].a = 0;")
    ),
    "cached_program": bug(
        "graph_float32_Sub_Sub",
        "keeps state from an earlier session",
        "program.c",
        "program->output_count = count;",
        "program->output_count = count; static Program first; if (!first.length && length == 2) first = *program;"
        "if (length == 2 && first.input_count == program->input_count) memcpy(program->code, first.code, 24);",
    ),
}

OF_CONDUCT = {
    "off_the_stream": bug(
        "Neg_13_float32_streams", "stream's order", "kernels.c", NEGATE, NEGATE.replace("stream", "NULL")
    ),
    "freed_too_early": bug(
        "graph_float32_streams", "freed too early", "device.c", "!queued_work && retired", "retired"
    ),
    "shared_state": bug(
        "Sub_14_float32_threads", "concurrent", "program.c", "  Tensor registers[", "  static Tensor registers["
    ),
    "shut_down_for_all": bug(
        "graph_float32_sessions",
        "session",
        "ep.c",
        "free(infos[i]);",
        "{ extern int closed; closed = 1; free(infos[i]); }",
        *("ep.c", 'trace("CreateEp");', "extern int closed; closed = 0;"),
        *("program.c", "typedef struct {\n  OrtNodeComputeInfo", "int closed;\ntypedef struct {\n  OrtNodeComputeInfo"),
        *before_each_run('if (closed) return fail("the session\'s device is shut down");'),
    ),
    "cyclic_claim": bug(
        "graph_float32_split",
        "makes a cycle",
        "ep.c",
        "if (!status) status = claim(",
        "bool fusable; for (size_t i = 0, k = 0; i < count; i++) if (!is_fusable(nodes[i], &fusable) && fusable) {"
        "const OrtNode* first = nodes[k]; nodes[k++] = nodes[i]; nodes[i] = first; } status = claim(",
    ),
    "no_kernel": bug("graph_float32_split", "it has no kernel", "ep.c", "if (kernel) TRY(", "if (!own) TRY("),
    "wears_out": bug(
        "Sub_14_float32_repeats",
        "right runs of one session",
        *before_each_run("Program* p = state; if (p->length == 1 && ++p->outputs[9] == 1024) p->code[0].op = OP_MUL;"),
    ),
    "swallows_error": bug(
        "Sub_14_float32_refusal",
        "swallows an error",
        *("program.c", "device_free(scratch[i]);\n  return status;", "device_free(scratch[i]);\n"),
        *(
            "program.c",
            "}\n\nstatic void release_state",
            "api->ReleaseStatus(status); return NULL; }\n\nstatic void release_state",
        ),
    ),
    "leak_on_error": bug(
        "graph_float32_refusal", "each failed run leaks", "program.c", QUEUE, QUEUE + "if (status) return status;"
    ),
    "device_leak": bug("graph_float32_leaks", "bytes of device memory", "program.c", "device_free(scratch[i]);", ";"),
    "large_blocks_leak": bug(
        "graph_float32_leaks",
        "device memory",
        "device.c",
        "  device_hold();",
        "if (block->size >> 20) return; device_hold();",
    ),
    "long_partitions_leak": bug(
        "graph_float32_leaks", "device memory", "program.c", "i < MAX_NODES; i++", "i < 16; i++"
    ),
    "copy_kernel_leak": bug(
        "graph_float32_onnxruntime",
        "each run inside onnxruntime leaks",
        *("kernels.c", "trace(direction);", "void* lost = malloc(8);"),
    ),
    "saving_leaks": bug(
        "Sub_14_float32_context",
        "each saving session leaks",
        *("context.c", "const void* payload = programs;", "const void* payload = programs; void* lost = malloc(64);"),
    ),
    "disowns_context": bug(
        "Sub_14_float32_context", "does not claim a context", "context.c", "strlen(EP_NAME), ORT", "6, ORT"
    ),
    "takes_any_context": bug(
        "Sub_14_float32_context", "whose source is", "context.c", "!strcmp(source, EP_NAME)", "*source"
    ),
    "one_file_for_all_graphs": bug(
        "graph_float32_context", "restored in a new process", "context.c", "config->files++", "0"
    ),
    "heap_leak": bug(
        "Sub_14_float32_leaks",
        "each run leaks 3",  # 32 bytes, and now and then one of noise.
        *before_each_run("void* lost = malloc(8);"),
    ),
    "kernel_leak": bug(
        "Neg_13_float32_leaks",
        "each session leaks",
        "kernels.c",
        "(OrtKernelImpl* self) { free(self); }",
        "(OrtKernelImpl* self) {}",
    ),
    "handle_leak": bug("Sub_14_float32_leaks", "each session leaks 1 OrtKernelRegistry", "ep.c", RELEASING, ""),
    "thread_leak": bug(
        "Sub_14_float32_leaks",
        "mapped memory",
        *("streams.c", "pthread_join(stream->thread, NULL);\n  free(stream);", ""),
    ),
    "file_leak": bug("Sub_14_float32_context", "open files", "context.c", "file);\n  fclose(file);", "file);"),
    "context_loses_state": bug(
        "graph_float32_context",
        "restored in a new process",
        *("context.c", RESTORED, "*program = programs[number == 2 ? 0 : number];"),
    ),
    "context_keeps_pointer": bug(
        "Sub_14_float32_context",
        "restored in a new process",
        "context.c",
        "const void* payload = programs;",
        "const void* payload = programs; static uint32_t ops[] = {0, 1, 2, 3}; uint32_t* table = ops;"
        "memcpy((void*)&programs->outputs[MAX_NODES - 2], &table, 8);",
        "context.c",
        RESTORED,
        RESTORED + "uint32_t* table; memcpy(&table, &programs->outputs[MAX_NODES - 2], 8);"
        "program->code[0].op = table[program->code[0].op];",
    ),
    "copy_kernel": bug(
        "graph_float32_onnxruntime",
        "inside onnxruntime",
        *("kernels.c", "element_count(&input) * sizeof(float)", "element_count(&input)"),
    ),
    "rounding_mode": bug(
        "Sub_14_float32_plain",
        "floating-point mode",
        *before_each_run("__builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);"),
    ),
    "crash": bug(
        SIZES,
        "host call: OrtApi.KernelContext_GetOutputCount",
        "program.c",
        LAUNCH,
        "size_t n; api->KernelContext_GetOutputCount(context, &n);"
        f"if (element_count(result) == 1024) *(volatile int*)0 = 1; {LAUNCH}",
    ),
    "hang": bug(SIZES, "hang", "program.c", LAUNCH, f"while (element_count(result) == 8) sched_yield(); {LAUNCH}"),
}

OF_THE_CONTRACT = {
    "null_callback": bug("streams", "WaitOnHost is NULL", "streams.c", ".WaitOnHost = wait_on_host,", ""),
    "no_version": bug("loading", "has the version 0", "factory.c", ".ort_version_supported = ORT_API_VERSION,", ""),
    "released_twice": bug("structs", "released before", "ep.c", RELEASING, RELEASING * 2),
    "short_copy": bug(
        "data transfer", "changed", "device.c", "target, source, size);\n  }", "target, source, size & ~3ul);\n  }"
    ),
    "first_copy_only": bug(
        "data transfer",
        "at once",
        "device.c",
        "i < count; i++) {\n    const void* source",
        "i < 1; i++) {\n const void* source",
    ),
    "no_copy_within": bug(
        "data transfer",
        "within the device",
        "device.c",
        "    device_copy(stream, target, source, size);",
        "if (!((uintptr_t)source & (uintptr_t)target & DEVICE_BIT)) device_copy(stream, target, source, size);",
    ),
    "no_flush": bug("streams", "Flush returns before", "streams.c", "while (stream->first) pthread", "if (0) pthread"),
    "no_host_wait": bug("streams", "WaitOnHost returns before", "streams.c", "await_notification(&notification);", ""),
    "no_device_wait": bug(
        "streams", "WaitOnDevice lets", "streams.c", "enqueue(waiting, await_notification,", "(void)("
    ),
}
