// DIDComm code that we did not write: SICPA's library, and the routing and pickup handlers of Veramo's mediator.
// It reads one call a line as JSON, and writes one answer a line.
const readline = require("node:readline");
const { pathToFileURL } = require("node:url");
const { Message } = require("didcomm-node");

const documents = new Map();
const secrets = new Map();
const didResolver = { resolve: async (did) => documents.get(did) ?? null };
const secretsResolver = {
  get_secret: async (id) => secrets.get(id) ?? null,
  find_secrets: async (ids) => ids.filter((id) => secrets.has(id)),
};

// `keys` are JWKs by their ids. Those with a `d` are this side's own.
function know(did, keys) {
  const ids = Object.keys(keys);
  const type = "JsonWebKey2020";
  const signs = (id) => keys[id].crv === "Ed25519";
  documents.set(did, {
    id: did,
    keyAgreement: ids.filter((id) => !signs(id)),
    authentication: ids.filter(signs),
    verificationMethod: ids.map((id) => ({ id, type, controller: did, publicKeyJwk: { ...keys[id], d: undefined } })),
    service: [],
  });
  for (const id of ids.filter((id) => keys[id].d)) secrets.set(id, { id, type, privateKeyJwk: keys[id] });
}

async function pack(plain, { sign = false, anonymous = false, ...options } = {}) {
  const message = new Message({ typ: "application/didcomm-plain+json", ...plain });
  const [from, signer] = [anonymous ? null : plain.from, sign ? plain.from : null];
  const [packed] = await message.pack_encrypted(plain.to[0], from, signer, didResolver, secretsResolver, {
    forward: false,
    ...options,
  });
  return JSON.parse(packed);
}

async function unpack(envelope) {
  const options = { unwrap_re_wrapping_forward: false };
  const [message, metadata] = await Message.unpack(JSON.stringify(envelope), didResolver, secretsResolver, options);
  return { message: message.as_value(), metadata };
}

const load = (name) => import(pathToFileURL(require.resolve(name)));
const queue = new Map();
const queuedFor = ({ where }) => {
  const did = where.find((each) => each.column === "to").value[0].replace(/%$/, "");
  return [...queue.values()].filter((message) => message.to.startsWith(did));
};
// What Veramo's handlers ask of their agent. Its own authcrypt follows an older draft, so SICPA's takes its place.
const agent = {
  emit() {},
  mediationManagerIsMediationGranted: async () => true,
  dataStoreSaveMessage: async ({ message }) => queue.set(message.id, message),
  dataStoreGetMessage: async ({ id }) => queue.get(id),
  dataStoreDeleteMessage: async ({ id }) => queue.delete(id),
  dataStoreORMGetMessages: async (query) => queuedFor(query).slice(0, query.take),
  dataStoreORMGetMessagesCount: async (query) => queuedFor(query).length,
  getDIDCommMessageMediaType: async () => "application/didcomm-encrypted+json",
  unpackDIDCommMessage: async ({ message }) => ({ ...(await unpack(JSON.parse(message))), metaData: {} }),
  // Veramo writes created_time as text, which SICPA refuses.
  packDIDCommMessage: async ({ message: { created_time, ...rest } }) => ({ message: await pack(rest) }),
};

async function mediate(raw) {
  const [veramo, base] = await Promise.all([load("@veramo/did-comm"), load("@veramo/message-handler")]);
  const handlers = ["DIDCommMessageHandler", "RoutingMessageHandler", "PickupMediatorMessageHandler"];
  const chain = new base.MessageHandler({ messageHandlers: handlers.map((name) => new veramo[name]()) });
  const message = await chain.handleMessage({ raw }, { agent });
  const answer = message.metaData.find((each) => each.type === "ReturnRouteResponse");
  return answer ? JSON.parse(answer.value).message : null;
}

(async () => {
  const calls = { know, pack, unpack, mediate, queued: () => queue.size };
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [name, ...values] = JSON.parse(line);
    try {
      console.log(JSON.stringify({ result: (await calls[name](...values)) ?? null }));
    } catch (error) {
      console.log(JSON.stringify({ error: String(error) }));
    }
  }
})();
