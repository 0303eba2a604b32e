// Each built-in op in one line: [the names of its inputs, forward, backward]. The result is y, and g is its gradient.
const sumsBack = ", each summed to its input's shape";
const unary = (forward, slope) => ["x", `y = ${forward}`, `dx = ${slope}`];
const earlier = ", a step of an earlier backward pass";
const addsAtIndices = ["h index", "y = h, added up at the indices" + earlier, "dh = g at the indices"];
const RULES = new Map(Object.entries({
  add: ["a b", "y = a + b", "da = g;  db = g" + sumsBack],
  sub: ["a b", "y = a − b", "da = g;  db = −g" + sumsBack],
  mul: ["a b", "y = a · b", "da = g · b;  db = g · a" + sumsBack],
  div: ["a b", "y = a / b", "da = g / b;  db = −g · a / b²" + sumsBack],
  maximum: ["a b", "y = max(a, b)", "g goes to the larger; equals share it"],
  minimum: ["a b", "y = min(a, b)", "g goes to the smaller; equals share it"],
  where: ["mask a b", "y = mask ? a : b", "g goes to whichever was chosen"],
  scale: unary("factor · x", "g · factor"),
  add_scalar: unary("x + term", "g"),
  neg: unary("−x", "−g"),
  abs: unary("|x|", "g · sign(x)"),
  exp: unary("exp(x)", "g · exp(x)"),
  log: unary("log(x)", "g / x"),
  sqrt: unary("√x", "g / (2 √x)"),
  sin: unary("sin(x)", "g · cos(x)"),
  cos: unary("cos(x)", "−g · sin(x)"),
  pow: unary("x ^ exponent", "g · exponent · x ^ (exponent − 1)"),
  clamp: unary("min(max(x, low), high)", "g where low ≤ x ≤ high, else 0"),
  relu: unary("max(x, 0)", "g where y > 0, else 0"),
  relu6: unary("min(max(x, 0), 6)", "g where 0 < y < 6, else 0"),
  leaky_relu: unary("x > 0 ? x : negative_slope · x", "g where x > 0, else g · negative_slope"),
  sigmoid: unary("1 / (1 + exp(−x))", "g · sigmoid(x) · (1 − sigmoid(x))"),
  tanh: unary("tanh(x)", "g · (1 − tanh(x)²)"),
  softplus: unary("log(1 + exp(x))", "g · sigmoid(x)"),
  silu: unary("x · s, with s = sigmoid(x)", "g · s · (1 + x · (1 − s))"),
  gelu: unary("x · Φ(x), with Φ the normal distribution function", "g · (Φ(x) + x · Φ′(x))"),
  hard_sigmoid: unary("relu6(x + 3) / 6", "g / 6 where −3 < x < 3, else 0"),
  hard_swish: unary("x · relu6(x + 3) / 6", "0 below −3, g above 3, and g · (2x + 3) / 6 between"),
  huber: unary("x² / 2 up to delta, and linear beyond", "g · clamp(x, −delta, delta)"),
  ncrelu: unary("concat(max(x, 0), min(x, 0))", "the first half of g where x ≥ 0, else the second"),
  cast: unary("x, in another type", "g, in the type of x"),
  copy: unary("x, in another layout", "g"),
  sum: unary("Σ x", "g, repeated for every element"),
  mean: unary("Σ x / n", "g / n, repeated for every element"),
  sum_over: unary("Σ x, along the axes", "g, repeated along the axes"),
  mean_over: unary("Σ x / n, along the axes", "g / n, repeated along the axes"),
  max_over: unary("the largest x along the axes", "g at the largest, else 0; equals share it"),
  reshape: unary("x, in another shape", "g, in the shape of x"),
  permute: unary("x, with its axes in another order", "g, with its axes put back"),
  transpose: unary("x, with two axes swapped", "g, with them swapped back"),
  broadcast_to: unary("x, repeated", "g, summed over the repeats"),
  slice: unary("a part of x", "g in that part, else 0"),
  pad: unary("x, with a border", "g, without the border"),
  flip: unary("x, reversed along the axes", "g, reversed along the axes"),
  concat: ["", "y = the inputs, side by side", "each input gets its slice of g"],
  gather: ["x index", "y = x at the indices", "dx = g, added up at the indices"],
  index_select: ["x index", "y = x at the indices", "dx = g, added up at the indices"],
  matmul: ["a b", "y = a b", "da = g bᵀ;  db = aᵀ g"],
  dgmm: ["a d", "y = a diag(d), or diag(d) a", "da = g scaled likewise;  dd = Σ g · a"],
  cdgmm: ["a d", "y = a diag(d), or diag(d) a, in complex numbers", "da = g scaled by conj(d);  dd = Σ g · conj(a)"],
  im2col: unary("the pixels under each window", "col2im(g), which adds them up where they came from"),
  col2im: unary("the windows' values, added up at their pixels", "im2col(g)"),
  max_pool2d: unary("the largest x in each window", "g at that pixel, else 0"),
  avg_pool2d: unary("the mean of each window", "g / n, spread over the window"),
  adaptive_avg_pool2d: unary("the mean of each window", "g / n, spread over the window"),
  interpolate: unary("a weighted sum of the nearest pixels", "g, spread back with the same weights"),
  conv_transpose2d: ["x W b", "y = col2im(Wᵀ x) + b", "dx = W im2col(g);  dW = x im2col(g)ᵀ;  db = Σ g"],
  depth_to_space: unary("x, with each pixel's channels spread over a window", "g, gathered back into channels"),
  space_to_depth: unary("x, with each window gathered into channels" + earlier, "g, spread back over the window"),
  involution2d: ["x K b", "y = Σ K · im2col(x) + b", "dx = col2im(K · g);  dK = Σ g · im2col(x);  db = Σ g"],
  dirac_weight: ["W α β", "y = α · identity + β · W / |W|", "dα = Σ g · identity;  dβ = Σ g · W / |W|;  " +
                 "dW = β / |W| · (g without its part along W)"],
  layer_norm: ["x γ β", "y = γ · n + β, with n = (x − mean) / σ along one axis",
               "dx = (h − mean(h) − n · mean(h · n)) / σ, with h = g · γ;  dγ = Σ g · n;  dβ = Σ g"],
  moments: ["x", "y = x, with each channel's mean and variance", "dx = g + (d mean + 2 · d variance · (x − mean)) / n"],
  cross_entropy: ["logits labels weight", "y = −log softmax(logits)[label], reduced over the examples",
                  "d logits = g · (softmax(logits) − target), times the example's share"],
  binary_cross_entropy: ["p t", "y = −t · log(p) − (1 − t) · log(1 − p)", "dp = g · (p − t) / (p · (1 − p))"],
  identity: ["", "y = the results of the separate ops, after a fusion was undone", "each input gets its result's g"],
  moments_over_ranks: ["mean variance", "y = the mean and the variance of all ranks' images together",
                       "g is summed over the ranks, and this rank's moments get their share of it"],
  mean_over_ranks: ["loss", "y = Σ count · loss / Σ count, over the ranks", "d loss = g · count / Σ count"],

  // What a recorded backward pass leaves on the tape. h is a gradient of that pass.
  accumulate: ["a b", "y = a + b, two gradients of one tensor" + earlier, "da = g;  db = g"],
  times_slope: ["h x", "y = h · f′(x)" + earlier, "dh = g · f′(x);  dx = g · h · f″(x)"],
  ncrelu_merge: ["h", "y = the first half of h where x ≥ 0, else the second" + earlier,
                 "dh = concat(g where x ≥ 0, g where x < 0), with 0 elsewhere"],
  index_add: addsAtIndices,
  scatter_add: addsAtIndices,
  unpool: ["h", "y = h, sent back to the pixels that were pooled" + earlier, "dh = g, pooled from those pixels"],
  pool: ["h", "y = h, pooled from the same pixels as in forward" + earlier, "dh = g, sent back to those pixels"],
  interpolate_dx: ["h", "y = h, spread back with the weights of interpolate" + earlier, "dh = interpolate(g)"],
  conv2d: ["x W", "y = W im2col(x)" + earlier, "dW = g im2col(x)ᵀ;  dx = col2im(Wᵀ g)"],
  conv2d_dx: ["x W h", "y = col2im(Wᵀ h)" + earlier, "dW = h im2col(g)ᵀ;  dh = W im2col(g)"],
  conv2d_dweight: ["x W h", "y = h im2col(x)ᵀ" + earlier, "dx = col2im(gᵀ h);  dh = g im2col(x)"],
  involution2d_dx: ["x K h", "y = col2im(K · h)" + earlier, "dK = Σ h · im2col(g);  dh = Σ K · im2col(g)"],
  involution2d_dkernels: ["x K h", "y = Σ h · im2col(x)" + earlier, "dx = col2im(g · h);  dh = Σ g · im2col(x)"],
}));

// ---- The ops that carry a part of batch norm. Which of their inputs are given tells what they do. ----

const NORM_INPUTS = ["x", "mean", "variance", "γ", "β"];
const NORM = "norm(x) = γ · (x − mean) / √(variance + ε) + β";

function activationOf(op, setting = "activation") {
  const name = op.settings.get(setting);
  return name && name !== "identity" ? name : "";
}

const inside = (name, argument) => (name || argument === "x + β" ? `${name}(${argument})` : argument);
const present = (...parts) => parts.filter(Boolean);

const isConvolution = op =>
  op.builtin && ["conv2d", "conv2d_1x1", "conv2d_depthwise", "linear"].includes(op.name) && op.inputCount > 5;
const isExpansion = op => op.builtin && op.name === "conv2d_1x1_depthwise";
const isNormPass = op => op.builtin && ["affine_act", "norm_mean"].includes(op.name);
const isFusedPool = op => op.builtin && op.name === "max_pool2d" && op.inputCount > 1;

// Fusion treats the bias of the layer before as a norm whose mean is 0, and whose variance and γ are 1. The page shows
// the bias alone. Before a gate or an NCReLU even the bias may be made up, as zeros, and then it shows nothing.
for (const op of ops.filter(op => isConvolution(op) || isExpansion(op) || isNormPass(op) || isFusedPool(op))) {
  const isAll = (tensor, x) => tensor?.kind === "constant" && tensor.name === "constant" && tensor.value &&
                               (tensor.value.values || [tensor.value.low, tensor.value.high]).every(v => v === x);
  op.onlyBias = op.settings.get("epsilon") === "0" && [0, 1, 1].every((x, i) => isAll(op.inputs[1 + i], x));
  if (op.onlyBias) op.inputs.fill(null, 1, isAll(op.inputs[4], 0) ? 5 : 4);
}

// How the op reads x: a formula, its name in a list of ops, and its name in a sentence
const readingOf = op => (!op.onlyBias ? ["norm(x)", "batch norm (normalising)", "the norm"]
                         : op.inputs[4] ? ["x + β", "add (the last layer's bias)", "the bias"] : ["x"]);

const MEASURING = "g first gains (d mean + 2 · d variance · (y − mean)) / n.";

function convolutionRule(op) {
  const [, , , , , , bias, gate] = op.inputs, activation = activationOf(op), measures = op.outputs.length > 1;
  const [normed, applying, theNorm] = readingOf(op), norm = op.inputs[4] || op.onlyBias;
  const x = norm ? "u" : "x", dense = op.name === "linear" || op.name === "conv2d_1x1";
  const columns = dense ? x : `im2col(${x})`, read = inside(activation, normed) + (gate ? " · gate" : "");
  return {
    inputs: [...NORM_INPUTS, "W", "b", "gate"],
    forward: `y = W ${columns}${bias ? " + b" : ""}${norm ? `, with u = ${read}` : ""}`,
    backward: `dW = g ${columns}ᵀ;  d${x} = ${dense ? "Wᵀ g" : "col2im(Wᵀ g)"}${bias ? ";  db = Σ g" : ""}` +
              (norm ? `;  then back through ${present(gate && "the gate", activation, theNorm).join(", ")}` : ""),
    remarks: present(norm && !op.onlyBias && NORM, measures && MEASURING),
    parts: present(norm && applying, activation, gate && "mul (by the gate)", op.name,
                   measures && "batch norm (measuring)"),
  };
}

function expansionRule(op) {
  const first = activationOf(op, "input_activation"), second = activationOf(op), measures = op.outputs.length > 1;
  const [normed, applying, theNorm] = readingOf(op), norm = op.inputs[4] || op.onlyBias;
  return {
    inputs: [...NORM_INPUTS, "W", "e's γ", "e's β", "K"],
    forward: `y = K im2col(${inside(second, "norm(e)")}), with e = W ${norm ? inside(first, normed) : "x"}`,
    backward: `e is computed again;  then back through ${present(
      "K", second, "e's norm and moments", "W", first, norm && theNorm).join(", ")}`,
    remarks: present("e is never stored.", NORM, measures && MEASURING),
    parts: present(norm && applying, first, "conv2d_1x1", "batch norm", second, "conv2d_depthwise",
                   measures && "batch norm (measuring)"),
  };
}

function poolRule(op) {
  const norm = op.inputs[4] || op.onlyBias, activation = activationOf(op), measures = op.outputs.length > 1;
  const [normed, applying, theNorm] = readingOf(op);
  return {
    inputs: NORM_INPUTS,
    forward: `y = the largest ${norm ? inside(activation, normed) : "x"} in each window`,
    backward: "g at that pixel, else 0" +
              (norm ? `;  then back through ${present(activation, theNorm).join(", ")}` : ""),
    remarks: present(norm && !op.onlyBias && NORM, measures && MEASURING),
    parts: present(norm && applying, activation, op.name, measures && "batch norm (measuring)"),
  };
}

function normRule(op) {
  const [, , , , , residual, residualNorm, , , , gate] = op.inputs, activation = activationOf(op);
  const gated = gate ? " · gate" : "", gating = gate && "mul (by the gate)", pools = op.name === "norm_mean";
  const [normed, applying] = readingOf(op), added = residualNorm ? "norm(residual)" : "residual";
  const value = residual ? inside(activation, `${inside("", normed)}${gated} + ${added}`)
                         : inside(activation, normed) + gated;
  const h = `g${pools ? " / pixels" : ""}${activation ? ` · ${activation}′` : ""}${gated}`;
  return {
    inputs: [...NORM_INPUTS, "residual", ...NORM_INPUTS.slice(1).map(name => "residual's " + name), "gate"],
    forward: `y = ${pools ? "each image's mean of " : ""}${value}`,
    backward: `dx = h${op.onlyBias ? "" : " · γ / √(variance + ε)"}${op.inputs[4] ? ";  dβ = Σ h" : ""}, ` +
              `with h = ${h}`,
    remarks: op.onlyBias ? [] : [NORM, "The mean and the variance get gradients of their own, like any other input."],
    parts: residual ? present(applying, gating, residualNorm && "the residual's batch norm", "add", activation)
                    : present(applying, activation, gating, pools && "mean_over"),
  };
}

// What the other fused ops stand for
const PARTS = new Map(Object.entries({
  ncrelu: ["clamp", "clamp", "concat"],
  dgmm: ["reshape", "mul"],
  cdgmm: ["four times mul", "sub", "add"],
  im2col: ["pad", "a slice for each tap", "stack"],
  col2im: ["a pad for each tap", "add", "slice"],
  involution2d: ["im2col", "mul", "sum_over"],
  dirac_weight: ["each filter's norm", "div", "mul", "add"],
}));

// {inputs, forward, backward, remarks, parts}. An op of the program's own may state its rule and its parts as the
// attributes "forward", "backward" and "fuses".
function ruleOf(op) {
  if (isConvolution(op)) return convolutionRule(op);
  if (isExpansion(op)) return expansionRule(op);
  if (isNormPass(op)) return normRule(op);
  if (isFusedPool(op)) return poolRule(op);
  const [inputs, forward, backward] = (op.builtin && RULES.get(op.name)) || [
    op.inputCount === 1 ? "x" : "", op.settings.get("forward") || `y = ${op.name}(its inputs)`,
    op.settings.get("backward") || "each input gets g times the slope of y in that input"];
  const broadcasts = op.inputs.some(input => input && String(input.shape) !== String(op.outputs[0].shape));
  return {inputs: inputs.split(" "), forward, backward: broadcasts ? backward : backward.replace(sumsBack, ""),
          remarks: [], parts: (op.builtin && PARTS.get(op.name)) || present(op.settings.get("fuses"))};
}

