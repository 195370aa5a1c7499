// For all the JavaScript and TypeScript in the repository. `./x lint` runs it from the root.

import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";
import typescript from "typescript-eslint";

const IN_A_BROWSER = ["http/console/**", "packaging/page/**", "plugins/host/src/browser/**", "tests/browser/{app,bench}/**"];
/** What tests/browser/app/main.js has. Tests use these in the functions that they run in the page. */
const TEST_PAGE = "collect countStores db failure foreshore openEdge own render token url user".split(" ");
const IN_A_PLUGIN = ["examples/javascript-function/**"];

export default defineConfig(
  globalIgnores(["target", "**/dist"]),
  js.configs.recommended,
  {
    linterOptions: { reportUnusedDisableDirectives: "error" },
    rules: { eqeqeq: ["error", "smart"], "no-var": "error", "prefer-const": "error" },
  },
  { files: IN_A_BROWSER, languageOptions: { globals: globals.browser } },
  {
    files: ["tests/browser/*.test.js", "tests/browser/app/**"],
    languageOptions: { globals: { ...globals.browser, ...Object.fromEntries(TEST_PAGE.map((it) => [it, "readonly"])) } },
  },
  { files: IN_A_PLUGIN, languageOptions: { globals: globals["shared-node-browser"] } },
  { ignores: [...IN_A_BROWSER, ...IN_A_PLUGIN], languageOptions: { globals: globals.nodeBuiltin } },
  { files: ["**/*.{ts,tsx,mts,cts}"], extends: [typescript.configs.recommended] },
  {
    files: ["sdk/js/src/**/*.ts"],
    extends: [typescript.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
    // A method is async so that a wrong argument rejects its promise, and does not throw.
    rules: { "@typescript-eslint/require-await": "off" },
  },
);
