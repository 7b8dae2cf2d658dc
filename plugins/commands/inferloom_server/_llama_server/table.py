"""llama-server's flags and variables, and what each means here.

A row is a flag's spellings. `=` follows if it takes a value, or `?` if that is optional. A word in
capitals is its variable without `LLAMA_ARG_`, and `!` marks the flag that a false value stands for.
"""

import re
from collections.abc import Callable

import attrs


@attrs.frozen
class Harmless:
    """It would change only speed, memory or logs."""

    reason: str


@attrs.frozen
class Refused:
    """It would change answers or access."""

    reason: str


Rewrite = Callable[[str], list[str]]
"""From the flag's value to this server's arguments."""

Meaning = Harmless | Refused | Rewrite | str | None
"""A text is the flag's name here, and None says that its first spelling is."""


def _override(key: str, kind: str, unset: float | None = None) -> Rewrite:
    def rewrite(value: str) -> list[str]:
        is_unset = unset is not None and float(value) == unset
        return [] if is_unset else ["--override-kv", f"rope.{key}={kind}:{value}"]

    return rewrite


def _device(name: str) -> list[str]:
    if found := re.fullmatch(r"CUDA(\d+)", name):
        return ["--backend", "cuda", "--device", f"cuda:{found[1]}"]
    return ["--backend", "cpu"] if name == "none" else ["--device", name]


def _preset(repository: str, port: int, *others: str) -> Rewrite:
    return lambda _: ["-hf", f"ggml-org/{repository}-GGUF", "--port", str(port), *others]


_GPT_OSS_SAMPLING = ("--temp", "1", "--top-p", "1", "--top-k", "0", "--min-p", "0.01")
_ALWAYS_ON = Harmless("it is always on")
_PLACEMENT = Harmless("--backend and --device place the whole model")
_THREADS = Harmless("-t sets all threads, and the system places them")
_MEMORY = Harmless("weights are copied into memory, unless --mapped is given")
_CACHE = Harmless("all prompts share one KV cache, which --cache-tokens and --cache-dir bound")
_LOGS = Harmless("logs go to standard error, and INFERLOOM_LOG sets what is logged")
_DRAFTS = Harmless(
    "the answers are the same without a draft, and `inferloom serve -md` takes a draft model"
)
_ABSENT = Harmless("what it tunes or turns off does not exist here")
_TEXT_ONLY = Refused("this server takes only text")
_PROXY = Refused("put a proxy in front of this server for that")

ROWS: list[tuple[Meaning, str]] = [
    (
        None,
        """
        -m --model = MODEL, -hf -hfr --hf-repo = HF_REPO, -a --alias = ALIAS, --host = HOST,
        --port = PORT, -t --threads = THREADS, -c --ctx-size = CTX_SIZE,
        -np --parallel = N_PARALLEL, -ub --ubatch-size = UBATCH,
        -n --predict --n-predict = N_PREDICT, -to --timeout = TIMEOUT,
        --temp --temperature = TEMPERATURE, --top-k = TOP_K, --top-p = TOP_P, --min-p = MIN_P,
        --repeat-penalty = REPEAT_PENALTY, --presence-penalty = PRESENCE_PENALTY,
        --frequency-penalty = FREQUENCY_PENALTY, --samplers --sampler-seq --sampling-seq =,
        --pooling = POOLING, --api-key-file = API_KEY_FILE, --sse-ping-interval = SSE_PING_INTERVAL,
        --webui --ui UI, --no-webui --no-ui !UI, --chat-template = CHAT_TEMPLATE,
        --chat-template-file = CHAT_TEMPLATE_FILE, --chat-template-kwargs = CHAT_TEMPLATE_KWARGS,
        --reasoning -rea = REASONING, --reasoning-format = THINK, --reasoning-budget = THINK_BUDGET,
        --reasoning-effort = REASONING_EFFORT, --prefill-assistant PREFILL_ASSISTANT,
        --no-prefill-assistant !PREFILL_ASSISTANT, -ctk --cache-type-k = CACHE_TYPE_K,
        -ctv --cache-type-v = CACHE_TYPE_V, -hff --hf-file = HF_FILE, -hft --hf-token =,
        --offline OFFLINE
        """,
    ),
    ("--reuse-prefix", "--cache-prompt CACHE_PROMPT"),
    ("--no-reuse-prefix", "--no-cache-prompt !CACHE_PROMPT"),
    (
        lambda text: [] if text == "localhost" else ["--cors-origins", text],
        "--cors-origins = CORS_ORIGINS",
    ),
    (_device, "-dev --device = DEVICE"),
    (_override("scaling.type", "str"), "--rope-scaling = ROPE_SCALING_TYPE"),
    (_override("scaling.factor", "float"), "--rope-scale = ROPE_SCALE"),
    (_override("freq_base", "float", 0), "--rope-freq-base = ROPE_FREQ_BASE"),
    (
        lambda text: (
            _override("scaling.factor", "float")(str(1 / float(text))) if float(text) else []
        ),
        "--rope-freq-scale = ROPE_FREQ_SCALE",
    ),
    (_override("scaling.original_context_length", "int", 0), "--yarn-orig-ctx = YARN_ORIG_CTX"),
    (_override("scaling.yarn_beta_fast", "float", -1), "--yarn-beta-fast = YARN_BETA_FAST"),
    (_override("scaling.yarn_beta_slow", "float", -1), "--yarn-beta-slow = YARN_BETA_SLOW"),
    (_preset("Qwen2.5-Coder-1.5B-Q8_0", 8012), "--fim-qwen-1.5b-default"),
    (_preset("Qwen2.5-Coder-3B-Q8_0", 8012), "--fim-qwen-3b-default"),
    (_preset("Qwen2.5-Coder-7B-Q8_0", 8012), "--fim-qwen-7b-default --fim-qwen-7b-spec"),
    (_preset("Qwen2.5-Coder-14B-Q8_0", 8012), "--fim-qwen-14b-spec"),
    (_preset("Qwen3-Coder-30B-A3B-Instruct-Q8_0", 8012), "--fim-qwen-30b-default"),
    (_preset("gpt-oss-20b", 8013, *_GPT_OSS_SAMPLING), "--gpt-oss-20b-default"),
    (_preset("gpt-oss-120b", 8013, *_GPT_OSS_SAMPLING), "--gpt-oss-120b-default"),
    (_preset("embeddinggemma-300M-qat-q4_0", 8011), "--embd-gemma-default"),
    (
        _ALWAYS_ON,
        """
        --jinja JINJA, --metrics ENDPOINT_METRICS, -cb --cont-batching CONT_BATCHING, -e --escape,
        -kvu --kv-unified KV_UNIFIED, --perf PERF, --repack REPACK
        """,
    ),
    (
        Harmless("every model serves all the jobs that it can do"),
        "--embedding --embeddings EMBEDDINGS, --rerank --reranking RERANKING",
    ),
    (Harmless("attention has one implementation"), "-fa --flash-attn ? FLASH_ATTN"),
    (
        Harmless("-ub sets the size of a step"),
        "-b --batch-size = BATCH, -nocb --no-cont-batching !CONT_BATCHING",
    ),
    (
        _PLACEMENT,
        """
        -ngl --gpu-layers --n-gpu-layers = N_GPU_LAYERS, -sm --split-mode = SPLIT_MODE,
        -ts --tensor-split = TENSOR_SPLIT, -mg --main-gpu = MAIN_GPU, -fit --fit ? FIT,
        -fitt --fit-target = FIT_TARGET, -fitc --fit-ctx = FIT_CTX, -kvo --kv-offload KV_OFFLOAD,
        -nkvo --no-kv-offload !KV_OFFLOAD, --op-offload --no-op-offload, --no-host NO_HOST,
        -ot --override-tensor = OVERRIDE_TENSOR, -cmoe --cpu-moe CPU_MOE, --rpc = RPC,
        -ncmoe --n-cpu-moe = N_CPU_MOE, -ncffn --n-cpu-ffn = N_CPU_FFN,
        --moe-cache-mib = MOE_CACHE_MIB, --moe-cache-cpu-share = MOE_CACHE_CPU_SHARE,
        -bs --backend-sampling BACKEND_SAMPLING
        """,
    ),
    (
        _THREADS,
        """
        -tb --threads-batch =, --threads-http = THREADS_HTTP, -C --cpu-mask =, -Cr --cpu-range =,
        -Cb --cpu-mask-batch =, -Crb --cpu-range-batch =, --cpu-strict =, --cpu-strict-batch =,
        --prio =, --prio-batch =, --poll =, --poll-batch =, --numa = NUMA
        """,
    ),
    (
        _MEMORY,
        """
        --mlock MLOCK, --mmap MMAP, --no-mmap !MMAP, -lm --load-mode = LOAD_MODE, --check-tensors,
        -lzm --lazy-mode = LAZY_MODE, -nr --no-repack !REPACK, -dio --direct-io DIO,
        -ndio --no-direct-io !DIO, --sleep-idle-seconds =
        """,
    ),
    (
        _CACHE,
        """
        --cache-reuse = CACHE_REUSE, -cram --cache-ram = CACHE_RAM, --swa-full SWA_FULL,
        -no-kvu --no-kv-unified !KV_UNIFIED, --kv-unified-per-slot = KV_UNIFIED_PER_SLOT,
        -ctxcp --ctx-checkpoints --swa-checkpoints = CTX_CHECKPOINTS,
        -sps --slot-prompt-similarity =, -cms --checkpoint-min-step = CHECKPOINT_MIN_SPACING_NT,
        --cache-idle-slots CACHE_IDLE_SLOTS, --no-cache-idle-slots !CACHE_IDLE_SLOTS,
        --slot-save-path = SLOT_SAVE_PATH, -dt --defrag-thold = DEFRAG_THOLD
        """,
    ),
    (
        _LOGS,
        """
        --log-disable, --log-file = LOG_FILE, --log-jsonl LOG_JSONL, --no-log-jsonl !LOG_JSONL,
        --log-colors ? LOG_COLORS, -v --verbose --log-verbose, --log-prompts-dir =, --no-perf !PERF,
        -lv --verbosity --log-verbosity = LOG_VERBOSITY, --log-prefix LOG_PREFIX,
        --no-log-prefix !LOG_PREFIX, --log-timestamps LOG_TIMESTAMPS,
        --no-log-timestamps !LOG_TIMESTAMPS
        """,
    ),
    (
        _DRAFTS,
        """
        -md --model-draft --spec-draft-model = SPEC_DRAFT_MODEL, --spec-type = SPEC_TYPE,
        -hfd -hfrd --hf-repo-draft --spec-draft-hf = SPEC_DRAFT_HF_REPO, --spec-default,
        --spec-draft-n-max = SPEC_DRAFT_N_MAX, --spec-draft-n-min = SPEC_DRAFT_N_MIN,
        --draft --draft-n --draft-max = DRAFT_MAX, --draft-min --draft-n-min = DRAFT_MIN,
        --spec-draft-p-min --draft-p-min = SPEC_DRAFT_P_MIN,
        --spec-draft-sampling = SPEC_DRAFT_SAMPLING,
        --spec-draft-p-split --draft-p-split = SPEC_DRAFT_P_SPLIT,
        --spec-draft-n-ubatch = SPEC_DRAFT_N_UBATCH, -devd --device-draft --spec-draft-device =,
        -ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl = N_GPU_LAYERS_DRAFT,
        -ctkd --cache-type-k-draft --spec-draft-type-k = SPEC_DRAFT_CACHE_TYPE_K,
        -ctvd --cache-type-v-draft --spec-draft-type-v = SPEC_DRAFT_CACHE_TYPE_V,
        --spec-draft-backend-sampling SPEC_DRAFT_BACKEND_SAMPLING,
        --no-spec-draft-backend-sampling !SPEC_DRAFT_BACKEND_SAMPLING,
        -cmoed --cpu-moe-draft --spec-draft-cpu-moe SPEC_DRAFT_CPU_MOE,
        -ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe = SPEC_DRAFT_N_CPU_MOE,
        -otd --override-tensor-draft --spec-draft-override-tensor =,
        -td --threads-draft --spec-draft-threads =,
        -tbd --threads-batch-draft --spec-draft-threads-batch =,
        -Cd --cpu-mask-draft --spec-draft-cpu-mask =,
        -Crd --cpu-range-draft --spec-draft-cpu-range =,
        -Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch =,
        --cpu-strict-draft --spec-draft-cpu-strict =, --prio-draft --spec-draft-prio =,
        --cpu-strict-batch-draft --spec-draft-cpu-strict-batch =, --poll-draft --spec-draft-poll =,
        --prio-batch-draft --spec-draft-prio-batch =, --poll-batch-draft --spec-draft-poll-batch =,
        -lcs --lookup-cache-static =, -lcd --lookup-cache-dynamic =, --spec-ngram-mod-n-min =,
        --spec-ngram-mod-n-max =, --spec-ngram-mod-n-match =,
        """
        + ",".join(
            f"--spec-ngram{kind}-{setting} ="
            for kind in ("", "-simple", "-map-k", "-map-k4v")
            for setting in ("size-n", "size-m", "min-hits")
        ),
    ),
    (
        _ABSENT,
        """
        --warmup --no-warmup, --no-context-shift !CONTEXT_SHIFT, --keep =, --slots ENDPOINT_SLOTS,
        --no-slots !ENDPOINT_SLOTS, --props ENDPOINT_PROPS, --tags = TAGS, --reuse-port REUSE_PORT,
        --no-mmproj --no-mmproj-auto !MMPROJ_AUTO, --mmproj-auto MMPROJ_AUTO,
        --mmproj-offload MMPROJ_OFFLOAD, --no-mmproj-offload !MMPROJ_OFFLOAD,
        -mmdev --mmproj-device =, --image-min-tokens = IMAGE_MIN_TOKENS,
        --image-max-tokens = IMAGE_MAX_TOKENS, --mtmd-batch-max-tokens = MTMD_BATCH_MAX_TOKENS,
        --video-fps = VIDEO_FPS, --video-timestamp-interval = VIDEO_TIMESTAMP_INTERVAL,
        --video-ffmpeg-dir = VIDEO_FFMPEG_DIR, --ui-config --webui-config = UI_CONFIG,
        --ui-config-file --webui-config-file = UI_CONFIG_FILE,
        --no-ui-mcp-proxy --no-webui-mcp-proxy !UI_MCP_PROXY, -no-ag --no-agent !AGENT,
        --no-cors-credentials !CORS_CREDENTIALS, --no-skip-chat-parsing !SKIP_CHAT_PARSING,
        --no-reasoning-preserve !REASONING_PRESERVE, --models-max = MODELS_MAX,
        --models-memory-margin = MODELS_MEMORY_MARGIN, --models-autoload MODELS_AUTOLOAD,
        --no-models-autoload !MODELS_AUTOLOAD, --adaptive-decay =
        """,
    ),
    (
        Harmless("a single --lora still applies, unless a request names the base model"),
        "--lora-init-without-apply",
    ),
    (
        _TEXT_ONLY,
        """
        -mm --mmproj = MMPROJ, -mmu --mmproj-url = MMPROJ_URL, --media-path =, --tts-lang =,
        --tts-voice =, --media-allow-private-urls MEDIA_ALLOW_PRIVATE_URLS,
        --vision-gemma-4b-default, --vision-gemma-12b-default
        """,
    ),
    (
        _PROXY,
        """
        --ssl-key-file = SSL_KEY_FILE, --ssl-cert-file = SSL_CERT_FILE, --api-prefix = API_PREFIX,
        --path = STATIC_PATH, --cors-methods = CORS_METHODS, --cors-headers = CORS_HEADERS,
        --cors-credentials CORS_CREDENTIALS, --connect CONNECT, --connect-code = CONNECT_CODE
        """,
    ),
    (
        Refused("this server runs no tools; its clients do"),
        """
        --tools = TOOLS, --tools-runtime = TOOLS_RUNTIME, -ag --agent AGENT,
        --allow-unauthenticated-tools ALLOW_UNAUTHENTICATED_TOOLS,
        --mcp-servers-config = MCP_SERVERS_CONFIG, --mcp-servers-json = MCP_SERVERS_JSON,
        --ui-mcp-proxy --webui-mcp-proxy UI_MCP_PROXY,
        --ui-mcp-proxy-allow-private-urls UI_MCP_PROXY_ALLOW_PRIVATE_URLS
        """,
    ),
    (
        Refused("give each model to -m or -hf"),
        """
        --models-dir = MODELS_DIR, --models-preset = MODELS_PRESET, -mu --model-url = MODEL_URL,
        -dr --docker-repo = DOCKER_REPO, --ple --shard = SHARD
        """,
    ),
    (
        Refused("the answers would not be those that it asks for"),
        """
        --lora-scaled =, --control-vector =, --control-vector-scaled =,
        --control-vector-layer-range =, --context-shift CONTEXT_SHIFT, --no-jinja !JINJA,
        --no-escape, --spm-infill, --adaptive-target =, --yarn-ext-factor = YARN_EXT_FACTOR,
        --yarn-attn-factor = YARN_ATTN_FACTOR, --skip-chat-parsing SKIP_CHAT_PARSING,
        --reasoning-budget-message = THINK_BUDGET_MESSAGE, --reasoning-preserve REASONING_PRESERVE,
        --spec-synth-len = SPEC_SYNTH_LEN, --spec-synth-rates = SPEC_SYNTH_RATES
        """,
    ),
    (
        Refused("see `inferloom --help` for the commands that report"),
        "--usage, --version, -cl --cache-list, --completion-bash, --list-devices",
    ),
]
