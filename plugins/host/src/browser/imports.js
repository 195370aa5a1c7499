// Makes the values that a plugin's core modules import.

// A plugin shares its stack with the edge, and could call the host with almost none left. An overflow in the
// host's own frames would leave its work half done. So each call first uses about 128 KiB of stack and gives
// it back, and any overflow happens here. Arguments fill a stack faster than frames do.
const PADDING = new Array(1024).fill(0);
const LEVELS = 16;

function fillStack() {
  if (this > 0) fillStack.apply(this - 1, PADDING);
}

export function hostFunction(dispatch, number) {
  return (...flat) => {
    fillStack.call(LEVELS);
    const result = dispatch(number, flat.map(BigInt));
    if (result === undefined) throw new Error("the host has ended the call");
    return result;
  };
}

export function mutableGlobal(type) {
  return new WebAssembly.Global({ value: type, mutable: true });
}

// With no prototype, an import can find nothing but what is put in it.
export function emptyObject() {
  return Object.create(null);
}
