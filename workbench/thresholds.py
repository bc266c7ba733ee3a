"""The limits that a verdict turns on, each with its reason. Errors are relative, and KL is in nats per token."""

# A weight against its reference. A margin is a factor on the error that its format's rounding gives.
MATRIX_MARGIN = 1.7  # rounding twice gives √2
BLOCK_MARGIN = 2.5  # above the worst single value, for a block that one outlier dominates
SUSPECT_MARGIN = 1.2  # one honest rounding stays below it
GAIN_LIMIT = 0.06  # rounding leaves the least-squares factor to the reference near 1
DRIFT = 0.005  # more than rounding to BF16 explains, in a weight that was never quantized
NEGLIGIBLE_SHARE = 0.02  # of the matrix's typical size: dead rows may be flushed to zero
NEGLIGIBLE_SIZE = 1e-7  # and so may dead experts
UNRELATED_ERROR = 0.5  # no rounding explains more, so it may be another matrix
CLEAR_IMPROVEMENT = 0.8  # a cause or a transform must leave less than this of the error, as noise would not
SAME_GAIN = 0.02  # fitted gains that are closer than this are one
GPTQ_MARGINS = 1.15, 5  # GPTQ leaves weights between these margins, to gain accuracy in the output
GPTQ_MOST_ERROR = 0.35  # in any format
MOST_LORA_RANK = 256
SAME_MODEL_AGREEMENT = 0.9  # of top tokens: weights that differ and agree so often were changed on purpose

# Stored values, with no reference.
TINY_SCALE = 1e-19  # its square is the smallest normal float32
SAME_GLOBAL_SCALE = 1e-3  # a smaller difference is less than BF16 shows
HARMFUL_GLOBAL_SCALE = 1.05  # as a ratio: half of what rounding to 4 bits costs
SIBLING_RATIO = 1.8  # just under the commonest wrong factor, 2
SIBLING_SPREADS = 10  # median deviations, for siblings that training has spread out
FEWEST_SIBLINGS = 6  # with fewer, the median means little
LONE_RATIO = 100  # and it takes this to stand out
MISSPELLING_LIKENESS = 0.75  # of an ignore entry to the name that was meant

# Smoothing and rotation.
FACTOR_AGREEMENT = 0.05  # between two estimates of one channel's factor
FACTOR_DEVIATIONS = 5  # standard errors of an estimate, since a model has a million channels
LEAST_FACTOR = 0.03  # factors that are all nearer to 1 than this are noise
AGREEING_CHANNELS = 0.9  # damaged matrices agree on a channel here and there by chance
FEW_ROWS_MARGIN = 1.3  # for an error that is estimated from 16 rows
ROTATION_TOLERANCE = 0.02  # for the embedding's rows, which are rounded to BF16 once or twice more
LEAST_ROTATED_LENGTH = 0.9  # centring shortens a row a little

# Static scales of activations and of the KV cache.
HARMFUL_LOSS = 0.1  # of one token's activations; about four times what rounding costs
HARMED_TOKENS = 0.1  # calibration on other text clips fewer
HARMFUL_OVERSHOOT = 4  # and never by so much
LEAST_RANGE_USED = 0.01  # below this, small activations may be flushed to zero
LEAST_INTEGER_RANGE_USED = 1 / 8  # integers lose a bit to every halving, and 5 bits are too few

# A layer's experts on the reference's input. These choose how many tokens are replayed, and decide no verdict.
ISOLATED_TOKENS = 128  # their median is within a few percent of that of all
WIDENING_MARGIN = 4  # times the format's rounding error. Six roundings in a row give about 2

# The output.
FEWEST_TOKENS = 16  # fewer cannot show a fault
KL_MARGIN = 2  # times the expected KL, which one model's own rounding stays well below
KL_DEVIATIONS = 2  # standard errors beside that, since one flipped routing can move a mean
GROSS_MARGIN, GROSS_KL = 10, 0.1  # beyond both, a KL with no known cause is an error
KL_CEILING = 0.5  # no usable quantization of a trained model is this far off
BF16_KL = 1e-4  # what BF16 arithmetic alone may give a model's mean
TOKEN_KL_FLOOR = 1e-5  # below this, float32 logits cannot resolve one token's KL
# Float32 log-probabilities cannot tell less of what is left of 1. A recording sums more of them than a server gives.
LEAST_RECORDED_REST, LEAST_SERVED_REST = 1e-5, 1e-6
REGRESSION_DEVIATIONS = 3.0  # standard errors, for about one false alarm in 300
RUN_TOKENS, FEWEST_RUNS = 64, 8  # a run is about a prompt, and fewer runs give no standard error
LEAST_REGRESSION = 0.02  # a smaller rise matters to nobody, however sure

# A launch line that is offered.
MOST_WEIGHT_SHARE = 0.8  # of a card's memory: engines take about 90%, and the KV cache and activations need room

# Task accuracy.
TASK_CONFIDENCE = 0.95  # that all of a run's intervals hold, so one run in 40 at most warns of a drop by chance
GROSS_ACCURACY_DROP = 0.05  # a sure loss of more is an error; a usable quantization loses a point or two

# Other code's arithmetic.
BF16_STEP = 2**-7  # the widest gap between neighbouring BF16 values, and so what another order of sums may move
EXPERTS_TOLERANCE = 0.02  # against transformers' experts; BF16 sums in another order differ by a quarter of this
FEWEST_KERNEL_TOKENS = 4  # to judge an expert by; one token's gap can be a whole FP8 step
NOISE_MARGIN = 4  # an honest server's KL may be this many times the jitter's
FALSE_ALARM_RATE = 0.001  # for a server at that margin, over prefill and decoding together; as much for traffic
CAUSE_SHARE = 1 / 3  # of a wrong server's KL, the most that its cause may leave; a harmless change leaves about all
TOKEN_DEPENDENCE = 2  # widens the standard error, since neighbouring tokens share their context
LEAST_TOP_MASS, MOST_TOP_MASS = 0.05, 1.05  # of the likeliest tokens together; above 1 for BF16's rounding

# A device against the CPU, on one small layer.
FLOAT32_SUMS = 1e-5  # some hundred float32 terms in another order differ by 5e-7, and in TF32 by 3e-4
BF16_STEPS = 4  # of `BF16_STEP`: a layer's few dozen roundings, of up to half a step each, add in squares
FLIPPED_ROWS = 0.1  # the share of rows in which a float32 sum may put a value on the other side of a rounding boundary
ROUNDED_OTHERWISE = 8  # times the format's error: twice what seven projections' inputs give if all round otherwise

# Rollouts' log-probabilities against the emulation's. They share the server's rate of false alarms.
ROLLOUT_MARGIN = 2  # on jitter's squared differences: room for weights that another quantizer rounded
LOGPROB_FLOOR = 1e-4  # files often keep no more digits
CERTAIN_LOGPROB = -1e-3  # above this, a difference is lost in that floor
FEWEST_TELLING_TOKENS = 32  # that are not certain; with fewer, only a gross fault would show
OUTLIER_SHARE, OUTLIER_MARGIN = 0.005, 3  # no more tokens than this are so many times beyond that tail of the noise
LESS_ROUNDING_GAIN = 3  # in squares. Not rounding at all is twice as near to a rounding as another rounding is
FLIPPED_TOKENS = 2  # and one more in 2,048, may be off by any possible amount: a flipped routing can do that
STANDOUT_RATIO, ROW_SPREAD = 5, 12  # a row's typical gap over the file's; and in its logarithm, over the tokens' root
LEAST_DOUBT = 0.05  # 1 less a token's probability, which its gap is measured against
ROUTING_MARGIN, ROUTING_FLOOR = 2.5, 0.01  # times the share of experts that jitter changes, and a share beside that
SAME_TEMPERATURE = 0.02  # a fitted one that is nearer than this to another is that one
OTHER_ROUNDING = 1.05  # times the error of rounding to nearest, which another quantizer stays within
GAP_CONFIDENCE = 0.95  # of each part's interval

# One step of a traced engine. Margins are factors on the step's own rounding noise, which is at least `BF16_STEP`.
MEDIAN_MARGIN = 1.5  # above √2, the distance between two independent roundings
TOKEN_MARGIN = 3.5  # for single tokens, of which a model has millions
CHANNEL_MARGIN, CHANNEL_GROUP = 3, 32  # for so many neighbouring channels over all tokens: a quarter of a block
STEP_GAIN_LIMIT = 0.02  # rounding has no bias, so the least-squares factor over all tokens stays well within this
GAIN_DEVIATIONS = 2  # times the noise over the root of the tokens beside that, as if each token's were all gain
MOST_STEP_NOISE = 0.25  # with more, a row of zeros would nearly pass. Experts in NVFP4 have about 0.17
FEWEST_FOR_MEDIAN = 4  # tokens; fewer are judged only one by one
WHOLE_NOT_PARTIAL = 0.1  # a rank's output that is this near the whole is no partial sum
CAUSE_MARGIN, CAUSE_IMPROVEMENT = 2, 0.5  # a cause leaves at most this much noise, and this share of the error
CAUSE_TOKENS = 0.75  # and so many of the wrong tokens within their limits, since a few may be routed otherwise
FITTED_PENALTY = 1.25  # a cause with a fitted number must do this much better than one without
STANDS_OUT = 0.3  # the other experts, or ranks, are off by less than this share of those that are blamed
OTHER_MODEL_SHARE = 0.8  # of the projections: with so many wrong, and the embedding too, it is another model

# A trainer's own codes against the rollout's.
FLOAT32_SLACK = 1e-6  # a few steps of float32, for a scale or a quotient that is computed in another order
OTHER_MODE_SHARE = 0.1  # of the codes on the far side: stochastic rounding puts a quarter there, and truncation half
TRAINING_MOVE = 0.5  # of the matrix's typical size; training moves no weight so far between two syncs

# A live engine's weights, by their sketches.
EXACT = 2e-5  # what float32 sums in another order give
EXACT_SHARE = 0.75  # so many exact matrices show that the engine's quantizer is ours
ROUNDED_AGAIN = 0.02  # when an engine merges per-tensor scales, its order of operations moves a few codes
OTHER_QUANTIZER = 0.08  # two independent roundings give 3.7%, and a sketch may double that
OTHER_4_BIT_QUANTIZER = 0.45  # two independent roundings give 17%, and GPTQ's more
MOST_TIES = 0.03  # if one BF16 value in 16 is a tie in FP8, and all fall the other way, that gives 2.3%
TIE_MARGIN = 3  # over what ties can move a matrix; a sketch may double that, and a slice have more of them
ALIKE = 0.8  # the cosine of two sketches; unrelated ones have 0 ± 0.125
NEAR = 0.25  # rearranging a matrix gives 1 or more
UNSCALED_GAIN, UNSCALED_REST = 0.05, 0.7  # a wrong size is a gain beyond the first that leaves less than the second
