// Builds the models of tests/fixtures/tfjs that come from TensorFlow.js itself, then records what it computes for all
// of them. It needs the package @tensorflow/tfjs. Run make_tfjs_fixtures.py first.
const fs = require("fs");
const path = require("path");
const tf = require("@tensorflow/tfjs");

const FOLDER = path.join(__dirname, "..", "tests", "fixtures", "tfjs");
const L = tf.layers;

const MODELS = {
  native_cnn: () => tf.sequential({layers: [
    L.conv2d({inputShape: [6, 6, 2], filters: 3, kernelSize: 3, padding: "same", activation: "relu6"}),
    L.batchNormalization(), L.zeroPadding2d(), L.separableConv2d({filters: 3, kernelSize: 2, activation: "swish"}),
    L.averagePooling2d({poolSize: 2, padding: "same"}), L.upSampling2d({interpolation: "bilinear"}), L.prelu(),
    L.conv2dTranspose({filters: 2, kernelSize: 3, strides: 2, activation: "hardSigmoid"}), L.cropping2D({cropping: 2}),
    L.depthwiseConv2d({kernelSize: 3, activation: "mish"}), L.leakyReLU(), L.globalMaxPooling2d({}),
    L.dropout({rate: 0.2}), L.layerNormalization(), L.dense({units: 3, activation: "logSoftmax"}),
  ]}),
  native_text: () => tf.sequential({layers: [
    L.embedding({inputDim: 10, outputDim: 4, inputLength: 5, maskZero: true}),
    L.lstm({units: 3, returnSequences: true}),
    L.bidirectional({layer: L.gru({units: 2, returnSequences: true}), mergeMode: "ave"}),
    L.rnn({cell: [L.simpleRNNCell({units: 3}), L.lstmCell({units: 2})]}),
  ]}),
  native_functional: () => {
    const inputs = [tf.input({shape: [4, 3], name: "a"}), tf.input({shape: [4, 3], name: "b"})];
    const tower = tf.sequential({layers: [
      L.conv1d({inputShape: [4, 3], filters: 2, kernelSize: 2, activation: "selu"}),
      L.timeDistributed({layer: L.dense({units: 2, activation: "gelu"})}), L.flatten(),
    ]});
    const codes = inputs.map((input) => tower.apply(input));
    const joined = L.reLU({maxValue: 1}).apply(L.concatenate().apply(codes));
    return tf.model({inputs, outputs: [L.dot({axes: 1, normalize: true}).apply(codes), L.softmax().apply(joined)]});
  },
};

async function save(name, model) {
  model.setWeights(model.getWeights().map((weight, seed) => weight.add(tf.randomUniform(weight.shape, -0.3, 0.3, "float32", seed))));
  await model.save(tf.io.withSaveHandler(async ({modelTopology, format, generatedBy, weightSpecs, weightData}) => {
    const weightsManifest = [{paths: ["./weights.bin"], weights: weightSpecs}];
    fs.mkdirSync(path.join(FOLDER, name), {recursive: true});
    fs.writeFileSync(path.join(FOLDER, name, "model.json"), JSON.stringify({modelTopology, format, generatedBy, weightsManifest}));
    fs.writeFileSync(path.join(FOLDER, name, "weights.bin"), Buffer.from(weightData));
  }));
}

async function load(name) {
  const json = JSON.parse(fs.readFileSync(path.join(FOLDER, name, "model.json")));
  const artifacts = await tf.io.getModelArtifactsForJSON(json, async (manifest) => {
    const shards = manifest.flatMap((group) => group.paths.map((shard) => fs.readFileSync(path.join(FOLDER, name, shard))));
    return [manifest.flatMap((group) => group.weights), new Uint8Array(Buffer.concat(shards)).buffer];
  });
  return (json.format === "graph-model" ? tf.loadGraphModel : tf.loadLayersModel)(tf.io.fromMemory(artifacts));
}

function sample(input, seed) {
  const shape = input.shape.map((size) => (size > 0 ? size : 2));
  if (input.dtype === "string") return tf.tensor(["3", "4"]);
  if (shape.length === 2 && shape[1] === 5) return tf.tensor([[1, 2, 3, 0, 0], [4, 0, 5, 6, 7]], shape, input.dtype);
  return tf.randomNormal(shape, 0, 1, "float32", seed);
}

async function record(name) {
  const model = await load(name);
  const ports = model.inputs.filter((input) => model.modelSignature?.inputs[`${input.name}:0`]?.resourceId == null);
  const inputs = ports.map(sample);
  const results = await (model.executeAsync ? model.executeAsync(inputs) : model.predict(inputs));
  const names = model.outputNames ?? Object.keys(model.modelSignature.outputs);
  const byName = (keys, tensors) => Object.fromEntries(keys.map((key, index) => [key, tensors[index].arraySync()]));
  const recorded = {inputs: byName(ports.map((input) => input.originalName ?? input.name), inputs), outputs: byName(names, [results].flat())};
  fs.writeFileSync(path.join(FOLDER, name, "recorded.json"), JSON.stringify(recorded));
}

(async () => {
  for (const [name, build] of Object.entries(MODELS)) await save(name, build());
  for (const name of fs.readdirSync(FOLDER)) await record(name);
})();
