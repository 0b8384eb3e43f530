// Writes zod_fields.json: `npm install zod@4.6.7 zod-to-json-schema`, then
// `node zod_fields.mjs > zod_fields.json`.
import { z } from "zod";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const each = (names, make) => Object.fromEntries(names.split(" ").map((n) => [n, make(n)]));

function common(z) {
  const tagged = (tag, rest) => z.object({ kind: z.literal(tag), ...rest });
  const shared = z.object({ n: z.number().int().min(0).max(9) });
  const tree = z.object({ name: z.string(), children: z.lazy(() => z.array(tree).max(2)) });
  return {
    ...each("string number boolean null any unknown", (n) => z[n]()),
    ...each("positive nonnegative negative nonpositive int", (n) => z.number()[n]()),
    length: z.string().min(2).max(5),
    regex: z.string().regex(/^[a-z]+\/\d{2}\S$/),
    startsWith: z.string().startsWith("a-b."),
    endsWith: z.string().endsWith(".ts"),
    includes: z.string().includes("[x]"),
    threePatterns: z.string().startsWith("a").endsWith("z").includes("m"),
    between: z.number().gt(-1.5).lte(2.25),
    multipleOf: z.number().int().multipleOf(5),
    literal: z.literal("a"),
    enum: z.enum(["a", "b"]),
    optional: z.string().optional(),
    nullable: z.string().nullable(),
    default: z.string().default("a").describe("A note"),
    readonly: z.array(z.string()).readonly(),
    array: z.array(z.number()).min(1).max(3),
    tuple: z.tuple([z.string(), z.number()]),
    tupleWithRest: z.tuple([z.string()]).rest(z.boolean()),
    passthrough: z.object({ a: z.string() }).passthrough(),
    catchall: z.object({ a: z.string() }).catchall(z.number()),
    record: z.record(z.string(), z.number()),
    recordOfEnum: z.record(z.enum(["a", "b"]), z.number()),
    recordOfPattern: z.record(z.string().regex(/^[a-z]+$/), z.number()),
    recordOfLength: z.record(z.string().min(1).max(3), z.number()),
    recordOfUuid: z.record(z.string().uuid(), z.number()),
    union: z.union([z.string(), z.number(), shared]),
    discriminatedUnion: z.discriminatedUnion("kind", [tagged("a", { x: shared }), tagged("b", {})]),
    intersection: z.intersection(z.object({ a: z.string() }), z.object({ b: z.number() })),
    reused: z.object({ a: shared, b: shared }),
    recursive: tree,
    never: z.never().optional(),
  };
}

const four = {
  ...common(z),
  ...each(
    "email guid uuid uuidv4 uuidv6 uuidv7 url httpUrl hostname emoji base64 base64url hex jwt " +
      "nanoid cuid cuid2 ulid xid ksuid ipv4 ipv6 cidrv4 cidrv6 mac e164 int32 uint32 float32 " +
      "float64 json file stringbool",
    (n) => z[n](),
  ),
  ...each("date time datetime duration", (n) => z.iso[n]()),
  ...each("lowercase uppercase", (n) => z.string()[n]()),
  datetimeWithOffset: z.iso.datetime({ offset: true, local: true }),
  hash: z.hash("sha256"),
  literals: z.literal(["a", 1, null]),
  templateLiteral: z.templateLiteral(["id-", z.number(), z.enum(["px", "em"])]),
  partialRecord: z.partialRecord(z.enum(["a", "b"]), z.number()),
  recordOfNumber: z.record(z.number(), z.string()),
  looseRecord: z.looseRecord(z.string().regex(/^s_/), z.string()),
  xor: z.xor([z.string(), z.number()]),
  meta: z.string().meta({ id: "Named", title: "T", deprecated: true, examples: ["a"] }),
};
const three = {
  ...common(z3),
  ...each(
    "email url uuid emoji nanoid cuid cuid2 ulid base64 base64url jwt ip cidr date time datetime " +
      "duration",
    (n) => z3.string()[n](),
  ),
  bigint: z3.bigint(),
  jsDate: z3.date(),
  set: z3.set(z3.string()),
  map: z3.map(z3.string(), z3.number()),
};

const rows = (prefix, fields, write) =>
  Object.entries(fields).map(([n, v]) => `"${prefix} ${n}": ${JSON.stringify(write(v))}`);
const all = [
  ...rows("zod4", four, (v) => z.toJSONSchema(z.object({ v }))),
  ...rows("zod3", three, (v) => zodToJsonSchema(z3.object({ v }))),
];
console.log(`{\n${all.join(",\n")}\n}`);
