import assert from "node:assert/strict";
import { test } from "node:test";

import { InvalidError, parseJson, stringifyJson } from "foreshore";

test("an integer is a number while that is exact, and a bigint beyond", () => {
  const text = "[9007199254740991,9007199254740992,-9223372036854775808,18446744073709551615,1.5]";
  const value = [2 ** 53 - 1, 2n ** 53n, -(2n ** 63n), 2n ** 64n - 1n, 1.5];
  assert.deepEqual(parseJson(text), value);
  assert.equal(stringifyJson(value), text);
  assert.equal(parseJson(stringifyJson(2n ** 70n)), 2n ** 70n);
});

test("a long integer is found wherever it lies", () => {
  for (let before = 0; before < 40; before++) {
    const value = ["1".repeat(before % 16) + "x".repeat(before), 2n ** 53n + 1n];
    assert.deepEqual(parseJson(stringifyJson(value)), value);
    assert.equal(parseJson(" ".repeat(before) + value[1]), value[1]);
  }
});

test("digits in strings, names and fractions are left alone", () => {
  const digits = "12345678901234567890";
  const others = { [digits]: `\\"${digits}\\`, quoted: `"${digits}`, small: 0.1 + 0.2, large: 1e20 };
  const value = { ...others, last: BigInt(digits) };
  assert.deepEqual(parseJson(stringifyJson(value)), value);
  const many = "\\".repeat(2_000_000);
  assert.deepEqual(parseJson(stringifyJson([many, 2n ** 60n])), [many, 2n ** 60n]);
});

test("a long number makes no invalid JSON valid, and sets no prototype", () => {
  for (const text of ["{12345678901234567890:1}", "012345678901234567890", '"12345678901234567890']) {
    assert.throws(() => parseJson(text), SyntaxError, text);
  }
  const parsed = parseJson('{"__proto__":{"n":12345678901234567890}}');
  assert.deepEqual([Object.keys(parsed), parsed.n], [["__proto__"], undefined]);
});

test("a decimal can keep its digits", () => {
  const parsed = parseJson('[1.10,25,-2e400,"0.5",12345678901234567890]', String);
  assert.deepEqual(parsed, ["1.10", 25, "-2e400", "0.5", 12345678901234567890n]);
});

test("what JSON would lose is converted or refused", (t) => {
  const value = { at: new Date(0), set: new Set([1n]), buffer: Buffer.from([7]), absent: undefined };
  assert.equal(stringifyJson(value), '{"at":"1970-01-01T00:00:00.000Z","set":[1],"buffer":[7]}');
  for (const wrong of [NaN, [Infinity], { at: new Date(NaN) }, Float32Array.of(NaN)]) {
    assert.throws(() => stringifyJson(wrong), InvalidError);
  }
  assert.equal(stringifyJson([{}, [], null, Object.create(null), new (class {})()]), "[{},[],null,{},{}]");
  const opaque = [{ map: new Map() }, Promise.resolve(), new Blob(["a"]), [1].values(), [new Error("a")], /a/];
  for (const wrong of [undefined, () => 1, { bytes: new ArrayBuffer(1) }, ...opaque]) {
    assert.throws(() => stringifyJson(wrong), TypeError);
  }
  t.after(() => delete BigInt.prototype.toJSON);
  BigInt.prototype.toJSON = () => "a string";
  assert.equal(stringifyJson({ n: 1n }), '{"n":1}');
});
