// Runs one model on onnxruntime's Node.js package, for `refrt conformance --backend "command:node adapter.js"`.

const fs = require("node:fs");
const ort = require("onnxruntime-node");
const protobuf = require("protobufjs");

// refrt writes numbers as little-endian bytes in raw_data, so these few fields of ONNX's message are enough.
const TensorProto = protobuf
  .parse(
    `syntax = "proto2";
    message TensorProto {
      repeated int64 dims = 1;
      optional int32 data_type = 2;
      repeated string string_data = 6;
      optional string name = 8;
      optional bytes raw_data = 9;
    }`,
  )
  .root.lookupType("TensorProto");

// By ONNX's number for each element type: onnxruntime's name for it, and the array that holds it.
const TYPES = {
  1: ["float32", Float32Array],
  2: ["uint8", Uint8Array],
  3: ["int8", Int8Array],
  4: ["uint16", Uint16Array],
  5: ["int16", Int16Array],
  6: ["int32", Int32Array],
  7: ["int64", BigInt64Array],
  8: ["string", Array],
  9: ["bool", Uint8Array],
  10: ["float16", Uint16Array],
  11: ["float64", Float64Array],
  12: ["uint32", Uint32Array],
  13: ["uint64", BigUint64Array],
};
const REFUSAL = /Could not find an implementation|Unsupported model IR|under development|not a registered|adapter cannot/;

function read(file) {
  const { name, dims, dataType, rawData, stringData } = TensorProto.decode(fs.readFileSync(file));
  const [type, Elements] = TYPES[dataType];
  const data = type === "string" ? stringData : new Elements(Uint8Array.from(rawData).buffer);
  return [name, new ort.Tensor(type, data, dims.map(Number))];
}

function write(file, { type, dims, data }) {
  const dataType = Number(Object.keys(TYPES).find((code) => TYPES[code][0] === type));
  const content =
    type === "string" ? { stringData: data } : { rawData: new Uint8Array(data.buffer, data.byteOffset, data.byteLength) };
  fs.writeFileSync(file, TensorProto.encode({ dims, dataType, ...content }).finish());
}

async function main(model, inputs, outputs) {
  const session = await ort.InferenceSession.create(model, { logSeverityLevel: 4, intraOpNumThreads: 1 });
  for (const { name, type } of [...session.inputMetadata, ...session.outputMetadata]) {
    if (!Object.values(TYPES).some(([known]) => known === type)) throw new Error(`the adapter cannot pass ${name}`);
  }
  const feeds = Object.fromEntries(fs.readdirSync(inputs).map((file) => read(`${inputs}/${file}`)));
  const results = await session.run(feeds);
  session.outputNames.forEach((name, number) => write(`${outputs}/output_${number}.pb`, results[name]));
}

main(...process.argv.slice(2)).catch((error) => {
  console.error(error.message);
  process.exitCode = REFUSAL.test(error.message) ? 3 : 1;
});
