// The methods of a handle that read and change the catalog.

import { integer, optional, record, rules, schema, text } from "./arguments.js";
import type {
  Abortable,
  CheckSchemaOptions,
  GrantOptions,
  IndexOptions,
  InviteOptions,
  IssuerOptions,
  MemberGrantOptions,
  MemberListOptions,
  NamespaceOptions,
  ReplaceTokenOptions,
  Rules,
  SinkOptions,
  TokenOptions,
} from "./options.js";
import type {
  DeadLetter,
  IndexStatus,
  Issuer,
  Member,
  Namespace,
  SharedGrant,
  Sink,
  Violation,
} from "./reports.js";
import type { Session } from "./session.js";
import type { Role } from "./values.js";

/** A member may read the part that its grant touches. Changes take an administrator, at a core. */
export class Catalog {
  /** @internal */
  protected readonly session: Session;

  /** @internal */
  constructor(session: Session) {
    this.session = session;
  }

  /** The namespaces that the grant covers. */
  async namespaces(options?: Abortable): Promise<Namespace[]> {
    return this.session.call("namespaces", [], options);
  }

  /** One namespace's mode, format and rules. */
  async namespace(name: string, options?: Abortable): Promise<Namespace> {
    return this.session.call("namespace", [text(name, "name")], options);
  }

  /** Fails as a failed condition if the name is taken. */
  async createNamespace(name: string, options?: NamespaceOptions): Promise<void> {
    const given = rules(record(options ?? {}, "the options"));
    await this.session.call("create_namespace", [text(name, "name")], given);
  }

  /** Sets the rules that are given. `null` removes a rule. */
  async alterNamespace(name: string, options: Rules): Promise<void> {
    const given = rules(record(options, "the rules"));
    await this.session.call("alter_namespace", [text(name, "name")], given);
  }

  /** The items that break `schema`, or else the namespace's own, each with the cause. */
  async checkSchema(ns: string, options?: CheckSchemaOptions): Promise<Violation[]> {
    const { schema: given, limit, ...rest } = record(options ?? {}, "the options");
    const args = [text(ns, "ns"), optional(schema, given, "schema"), optional(integer, limit, "limit")];
    return this.session.call("check_schema", args, rest);
  }

  /** Deletes a namespace and all its items. */
  async dropNamespace(name: string, options?: Abortable): Promise<void> {
    await this.session.call("drop_namespace", [text(name, "name")], options);
  }

  /** The state of each index on this node. */
  async indexes(options?: Abortable): Promise<IndexStatus[]> {
    return this.session.call("indexes", [], options);
  }

  /** Indexes fields, text or vectors. Each node builds the index in the background. */
  async createIndex(ns: string, name: string, options: IndexOptions): Promise<void> {
    await this.session.call("create_index", [text(ns, "ns"), text(name, "name")], options);
  }

  /** Removes an index. The items stay as they are. */
  async dropIndex(ns: string, name: string, options?: Abortable): Promise<void> {
    await this.session.call("drop_index", [text(ns, "ns"), text(name, "name")], options);
  }

  /** Waits until this node has built its indexes. Until then, reads are right but slower. */
  async waitForIndexes(ns: string, options?: Abortable): Promise<void> {
    await this.session.call("wait_for_indexes", [text(ns, "ns")], options);
  }

  /** Posts every later change of a scope. Returns the secret that signs its messages. */
  async createSink(name: string, scope: string, url: string, options?: SinkOptions): Promise<string> {
    const args = [text(name, "name"), text(scope, "scope"), text(url, "url")];
    return this.session.call("create_sink", args, options);
  }

  /** Each sink, and how far it has got. */
  async sinks(options?: Abortable): Promise<Sink[]> {
    return this.session.call("sinks", [], options);
  }

  /** The messages that a sink has given up on, oldest first. */
  async deadLetters(sink: string, options?: Abortable): Promise<DeadLetter[]> {
    return this.session.call("dead_letters", [text(sink, "sink")], options);
  }

  /** Makes a sink send its dead letters again, in the background. */
  async replaySink(sink: string, options?: Abortable): Promise<void> {
    await this.session.call("replay_sink", [text(sink, "sink")], options);
  }

  /** Deletes a sink's dead letters. */
  async discardDeadLetters(sink: string, options?: Abortable): Promise<void> {
    await this.session.call("discard_dead_letters", [text(sink, "sink")], options);
  }

  /** Removes a sink and its dead letters. */
  async dropSink(sink: string, options?: Abortable): Promise<void> {
    await this.session.call("drop_sink", [text(sink, "sink")], options);
  }

  /** A ticket, by default for one use within a day. Keep it as a secret. */
  async invite(name: string, role: Role, options?: InviteOptions): Promise<string> {
    return this.session.call("invite", [text(name, "name"), text(role, "role")], options);
  }

  /** Adds a member for HTTP, and returns its bearer token, which cannot be shown again. */
  async createToken(name: string, options?: TokenOptions): Promise<string> {
    const { role, ...rest } = record(options ?? {}, "the options");
    return this.session.call("create_token", [text(name, "name"), text(role ?? "client", "role")], rest);
  }

  /** A member's next token. Its earlier ones work through the `overlap`, by default a day. */
  async replaceToken(name: string, options?: ReplaceTokenOptions): Promise<string> {
    return this.session.call("replace_token", [text(name, "name")], options);
  }

  /** The members that meet every condition. */
  async members(options?: MemberListOptions): Promise<Member[]> {
    return this.session.call("members", [], options);
  }

  /** Replaces a member's whole grant. Without `grant`, it gives up any shared one. */
  async setGrant(member: string, options: MemberGrantOptions): Promise<void> {
    await this.session.call("set_grant", [text(member, "member")], options);
  }

  /** Ends a member's access, on open connections too, and voids the tickets for its name. */
  async revoke(member: string, options?: Abortable): Promise<void> {
    await this.session.call("revoke", [text(member, "member")], options);
  }

  /** Creates or replaces a grant that members share. `{name}` stands for each one's name. */
  async setSharedGrant(name: string, options: GrantOptions): Promise<void> {
    await this.session.call("set_shared_grant", [text(name, "name")], options);
  }

  /** Every shared grant, by name. */
  async sharedGrants(options?: Abortable): Promise<SharedGrant[]> {
    return this.session.call("shared_grants", [], options);
  }

  /** Fails as not found if there is none of this name. */
  async sharedGrant(name: string, options?: Abortable): Promise<SharedGrant> {
    return this.session.call("shared_grant", [text(name, "name")], options);
  }

  /** Removes a shared grant that no member or ticket has. */
  async removeSharedGrant(name: string, options?: Abortable): Promise<void> {
    await this.session.call("remove_shared_grant", [text(name, "name")], options);
  }

  /** Trusts an identity provider, or replaces its settings. `{CLAIM}` stands for each user's claim. */
  async addIssuer(name: string, options: IssuerOptions): Promise<void> {
    const { issuer, audience, ...rest } = record(options, "the options");
    const args = [text(name, "name"), text(issuer, "issuer"), text(audience, "audience")];
    await this.session.call("add_issuer", args, rest);
  }

  /** Every issuer, by name. */
  async issuers(options?: Abortable): Promise<Issuer[]> {
    return this.session.call("issuers", [], options);
  }

  /** Ends the access of all of an issuer's users. */
  async removeIssuer(name: string, options?: Abortable): Promise<void> {
    await this.session.call("remove_issuer", [text(name, "name")], options);
  }

  /** Shuts one user out, whatever token it has. `issuer` is the name given to `addIssuer`. */
  async revokeUser(issuer: string, subject: string, options?: Abortable): Promise<void> {
    await this.session.call("revoke_user", [text(issuer, "issuer"), text(subject, "subject")], options);
  }

  /** Undoes `revokeUser`. */
  async reinstateUser(issuer: string, subject: string, options?: Abortable): Promise<void> {
    await this.session.call("reinstate_user", [text(issuer, "issuer"), text(subject, "subject")], options);
  }

  /** The URL with which users sign in. It holds no secret. */
  async clusterUrl(options?: Abortable): Promise<string> {
    return this.session.call("cluster_url", [], options);
  }
}
